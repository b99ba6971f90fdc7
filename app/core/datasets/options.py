"""What `calibration` demands of its source. The plan and the tokenize step hold it to the same rules."""

import math

from app.core.datasets.limits import dataset_error
from app.core.errors import QuantkilnError
from app.core.spec.proof import Verify
from app.core.spec.recipe import BUILTIN_DATASET, Calibration

MIN_CALIBRATION_TOKENS = 2048
MIN_HELD_OUT_SAMPLES = 2
MAX_HELD_OUT_SHARE = 1 / 3


def least_calibration_tokens(calibration: Calibration, widest_input: int = 0) -> int:
    """Whole samples, and never more than the spec asks for."""
    samples = math.ceil(max(MIN_CALIBRATION_TOKENS, widest_input) / calibration.max_length)
    return min(samples, calibration.samples) * calibration.max_length


def least_dataset_tokens(calibration: Calibration, verify: Verify | None, widest_input: int) -> int:
    calibrated = least_calibration_tokens(calibration, widest_input)
    if verify is None:
        return calibrated
    with_held_out = min(calibrated + verify.samples * verify.max_length, calibrated / (1 - MAX_HELD_OUT_SHARE))
    return round(max(with_held_out, MIN_HELD_OUT_SAMPLES * verify.max_length / MAX_HELD_OUT_SHARE))


def no_chat_template() -> QuantkilnError:
    return dataset_error(
        "no_chat_template",
        "The data set holds chats, and the model has no chat template to render them with.",
        "Use a data set of plain text, or name a column of text in `calibration.column`.",
    )


def refuse_unused_fields(calibration: Calibration, is_file: bool) -> None:
    if not is_file and calibration.dataset != BUILTIN_DATASET:
        return
    for field in ("config", "split") if is_file else ("config", "split", "column"):
        if getattr(calibration, field) is not None:
            message = f"`calibration.{field}` does not apply to {'a file' if is_file else BUILTIN_DATASET}."
            raise QuantkilnError("invalid_value", message, "Remove the field.", f"calibration.{field}")
