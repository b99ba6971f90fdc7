"""What the service does, as plain functions.

A function that takes a session works inside its caller's transaction. One that takes the `Service` opens its own.
"""
