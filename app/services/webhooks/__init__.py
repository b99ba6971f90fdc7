"""Webhooks.

In: `triggers` are set up, `firings` records their events, and `builds` turns those into jobs.
Out: `endpoints` are set up, `outbox` records each message, `sender` sends it, and `deliveries` logs it.
"""
