"""What the Hub's answers mean to a user. The API and the fetch step say the same things."""

import time
from collections.abc import Callable
from typing import TypeVar

from app.core.errors import QuantkilnError

T = TypeVar("T")

HUB_UNAVAILABLE = "hub_unavailable"
_LONGEST_WAIT_SECONDS = 60.0


def call_hub(call: Callable[[], T], name: str, field: str, *, kind: str = "model", attempts: int = 3) -> T:
    """Retry what may pass (429, 5xx, a dropped connection), and name the cause of whatever remains."""
    attempt = 0
    while True:
        try:
            return call()
        except Exception as error:
            attempt += 1
            if (refusal := _translate(error, name, field, kind)) is None:
                raise
            if refusal.problem.code != HUB_UNAVAILABLE or attempt == attempts:
                raise refusal from error
            time.sleep(_wait_after(error, attempt))


def _translate(error: BaseException, name: str, field: str, kind: str) -> QuantkilnError | None:
    # huggingface_hub 1 raises httpx's errors and 2 raises httpx2's, so they are told apart by name.
    classes = {base.__name__ for base in type(error).__mro__}
    status = getattr(getattr(error, "response", None), "status_code", None)
    if "GatedRepoError" in classes:
        hint = "Accept its terms on the Hub, and set HF_TOKEN on the server and the workers to that account's token."
        return QuantkilnError(f"gated_{kind}", f"{name} is gated, and this service has no access to it.", hint, field)
    if "RevisionNotFoundError" in classes:
        hint = "Name one of its branches, tags or commits."
        return QuantkilnError("revision_not_found", f"{name} has no such revision.", hint, "revision")
    if "HFValidationError" in classes:
        hint = "Give OWNER/NAME for the Hub, or an absolute path."
        return QuantkilnError(f"{kind}_not_found", f"`{name}` is not a Hub id.", hint, field)
    if status in (401, 403, 404):
        hint = "Check the spelling. If it is private or gated, set HF_TOKEN. A path must be absolute."
        return QuantkilnError(f"{kind}_not_found", f"The Hub has no {kind} {name} (HTTP {status}).", hint, field)
    if status is not None or classes & {"TransportError", "ConnectionError", "LocalEntryNotFoundError"}:
        cause = f"HTTP {status}" if status else type(error).__name__
        hint = "Try again later. Without a network, use a folder."
        return QuantkilnError(HUB_UNAVAILABLE, f"The Hub did not deliver {name} ({cause}).", hint, field)
    return None


def _wait_after(error: BaseException, attempt: int) -> float:
    asked = getattr(getattr(error, "response", None), "headers", {}).get("Retry-After", "")
    return min(float(asked) if asked.isdecimal() else 0.5 * 2**attempt, _LONGEST_WAIT_SECONDS)
