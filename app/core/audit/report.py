"""The audit's result, as jobs store it and `quantkiln audit --json` prints it."""

from typing import Literal

from app.core.fields import Record

Severity = Literal["error", "warning"]


class Finding(Record):
    code: str
    severity: Severity
    message: str
    hint: str
    tensors: list[str] = []
    """The first hundred tensors at fault. Empty when the finding is about files or the config."""
    count: int = 1
    """How many tensors, files or settings are at fault."""


class LayerError(Record):
    layer: int
    modules: int
    error: float
    """The error over all of the layer's quantized weights."""
    worst_error: float
    worst_module: str


class WiderLimits(Record):
    recipe: list[str]
    """The options that move weights on purpose, such as `qep` and `scale_search`."""
    clipped_modules: int
    """Modules that were judged with room for clipping."""
    shifted_modules: int
    """Modules that were judged with room for QEP's shift as well."""


class AuditReport(Record):
    """An error is ‖decoded - source‖ / ‖source‖. Modules go by the source's names."""

    passed: bool
    """No finding is an error."""
    findings: list[Finding]
    formats: list[str] = []
    """Such as `gptq, 4 bits, group 128`. More than one in a mixed checkpoint."""
    namespace: str | None = None
    """`source`, `text` or `wrapped`: how the checkpoint's names follow from the source's."""
    quantized_modules: int = 0
    untouched_tensors: int = 0
    smoothed_sites: int = 0
    """Places at which recorded smoothing factors were undone before the comparison."""
    source_bytes: int = 0
    checkpoint_bytes: int = 0
    error: float | None = None
    """The error over all quantized weights. Null when none could be decoded."""
    layers: list[LayerError] = []
    module_errors: dict[str, float | list[float | None] | None] = {}
    """The error of each module, or null where it is not finite. Experts share a list, as in `experts.*.up_proj`."""
    rounded_to_nearest: list[str] = []
    """Integer modules that were plainly rounded, with no error compensation."""
    wider_limits: WiderLimits | None = None
    """Null when every module was held to the limits of plain GPTQ."""
    seconds: float = 0
