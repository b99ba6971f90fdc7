"""The worker pools: a runtime that claims stages, and the steps that it runs."""
