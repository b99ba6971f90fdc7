"""Assemble the checkpoint by rewriting headers and copying bytes."""
