"""Which of `calibration`'s fields apply to which source."""

from app.core.errors import QuantkilnError
from app.core.spec.recipe import BUILTIN_DATASET, Calibration


def refuse_unused_fields(calibration: Calibration, is_file: bool) -> None:
    if not is_file and calibration.dataset != BUILTIN_DATASET:
        return
    for field in ("config", "split") if is_file else ("config", "split", "column"):
        if getattr(calibration, field) is not None:
            message = f"`calibration.{field}` does not apply to {'a file' if is_file else BUILTIN_DATASET}."
            raise QuantkilnError("invalid_value", message, "Remove the field.", f"calibration.{field}")
