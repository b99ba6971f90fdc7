"""The model card, written from the plan and the reports alone."""

from app.core.card.render import render_card

__all__ = ["render_card"]
