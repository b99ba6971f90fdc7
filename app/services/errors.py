"""Refusals that are about the service's state and not about the request's content."""

from app.core.errors import QuantkilnError


class NotFoundError(QuantkilnError):
    def __init__(self, kind: str, name: str, hint: str = "Check the id.") -> None:
        super().__init__(f"{kind}_not_found", f"There is no {kind.replace('_', ' ')} {name[:200]}.", hint)


class ConflictError(QuantkilnError):
    """The request is sound, but not in the present state."""


class TooLargeError(QuantkilnError):
    """A body is over its limit."""
