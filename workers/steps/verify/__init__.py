"""Prove a checkpoint: boot it, compare it with the original, benchmark it and score it."""
