"""What `quantkiln doctor` finds."""

from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel

from app.core.errors import QuantkilnError


class Check(BaseModel):
    name: str
    status: Literal["ok", "warning", "failed"]
    message: str
    hint: str | None = None


class Caution(Exception):  # noqa: N818
    """Jobs can run, but not all of them, or not as well as they could."""

    def __init__(self, message: str, hint: str) -> None:
        super().__init__(message)
        self.hint = hint


def run_check(name: str, probe: Callable[[], str], hint: str = "") -> Check:
    """`probe` says what it found, or raises. `hint` is for errors that bring none."""
    try:
        return Check(name=name, status="ok", message=probe())
    except Caution as caution:
        return Check(name=name, status="warning", message=str(caution), hint=caution.hint)
    except QuantkilnError as error:
        return Check(name=name, status="failed", message=error.problem.message, hint=error.problem.hint)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        return Check(name=name, status="failed", message=reason, hint=hint or None)
