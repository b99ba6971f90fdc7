"""Every kind of finding, and the collector that folds thousands of cases into a few lines."""

from dataclasses import dataclass
from typing import Literal

from app.core.audit.report import Finding, Severity
from app.core.text import some_of

MAX_NAMES = 100
MAX_TEXT = 2000

_SAVE_AGAIN = "Save or download the checkpoint again."
_QUANTIZE_AGAIN = "Quantize again, and check the quantizer's log for these modules."
_COPY_FILE = "Copy the file from the source."


@dataclass(frozen=True)
class Kind:
    # A habit is a change that leaves the weights right: a warning in anybody's checkpoint, an error in a job's own.
    severity: Severity | Literal["habit"]
    hint: str


KINDS = {
    "unreadable_source": Kind("error", "Give the folder of the unquantized model that the checkpoint was made from."),
    "unreadable_checkpoint": Kind("error", _SAVE_AGAIN),
    "index_mismatch": Kind("error", "Write the index again from the shards' headers."),
    "index_size": Kind("habit", "Write the index again from the shards' headers."),
    "leftover_file": Kind("error", "Remove it: loaders differ in which weight files they pick up."),
    "not_quantized": Kind("error", "Give the quantized checkpoint first and the original as --source."),
    "unsupported_format": Kind("error", "The audit reads GPTQ, and compressed-tensors' integer, FP8 and FP4 formats."),
    "invalid_quantization_config": Kind("error", "Repair quantization_config in config.json."),
    "config_mismatch": Kind("error", "Make quantization_config describe the tensors, in vLLM's names too."),
    "vllm_unsupported": Kind("habit", "For vLLM, quantize symmetrically at 4 or 8 bits, without grouped desc_act."),
    "fused_mismatch": Kind("error", "Give all members of a fused layer one scheme, or quantize none of them."),
    "namespace_mismatch": Kind("error", "Load the model with the class that its config names, and save it again."),
    "config_changed": Kind("error", "Restore the source's value in config.json."),
    "config_rewritten": Kind("habit", "Use the source's config.json with quantization_config added."),
    "missing_tensor": Kind("error", "Copy untouched tensors from the source; quantize again for packed ones."),
    "unexpected_tensor": Kind("error", "Remove them, or give them the names that the source uses."),
    "redundant_tensor": Kind("habit", "Save the tensors that the source has."),
    "unverified_tensor": Kind("habit", "Name the model that lent them with --wrapper-from."),
    "no_vision_weights": Kind("warning", "Serve it with --language-model-only."),
    "tensor_layout": Kind("error", "Check bits and group size in the config against those that were used."),
    "invalid_smoothing": Kind("error", "Download the checkpoint again, with the file of its smoothing factors."),
    "tensor_changed": Kind("error", "Copy them from the source. Only smoothing that Quantkiln recorded can be undone."),
    "tensor_cast": Kind("habit", "Copy them from the source to keep its precision."),
    "invalid_scale": Kind("error", _QUANTIZE_AGAIN),
    "invalid_input_scale": Kind("error", "Calibrate again, and send every token through every expert."),
    "invalid_zero_point": Kind("error", "Make checkpoint_format and sym say how the zero points are stored."),
    "invalid_group_index": Kind("error", "Make desc_act and group_size say how the columns were grouped."),
    "weights_differ": Kind("error", f"Check that the source is the right model and revision. If so: {_QUANTIZE_AGAIN}"),
    "weights_damaged": Kind("error", _QUANTIZE_AGAIN),
    "weights_doubtful": Kind("warning", "Outliers can cause this in sound weights. Go by the perplexity."),
    "dead_columns": Kind("warning", "GPTQ zeroes inputs that calibration never excited. Use more varied text."),
    "negative_scale": Kind("habit", "Some quantizers write them on purpose. Check that your kernel takes them."),
    "rounded_to_nearest": Kind("warning", "If GPTQ was meant, calibrate on more, or more varied, text."),
    "tokenizer_rewritten": Kind("habit", "Copy the tokenizer's files from the source."),
    "missing_file": Kind("error", _COPY_FILE),
    "file_changed": Kind("error", _COPY_FILE),
    "file_rewritten": Kind("habit", _COPY_FILE),
    "plan_mismatch": Kind("error", "The quantizer did not follow the plan. Try another backend, and report it."),
}


def _printable(text: str) -> str:
    """Names come from a stranger's files, and go to terminals and databases."""
    return "".join(character if character.isprintable() else "?" for character in text[:MAX_TEXT])


class Findings:
    """Cases with the same code and summary become one finding."""

    def __init__(self, strict: bool = False) -> None:
        self._strict = strict
        self._cases: dict[tuple[str, str], dict[str, str | None]] = {}

    def add(self, code: str, summary: str, *cases: str) -> None:
        """Something about files or settings."""
        self._cases.setdefault((code, summary), {}).update(dict.fromkeys(cases))

    def add_tensor(self, code: str, summary: str, tensor: str, detail: str = "") -> None:
        self._cases.setdefault((code, summary), {})[f"{tensor} ({detail})" if detail else tensor] = tensor

    def collect(self) -> list[Finding]:
        findings = []
        for (code, summary), cases in self._cases.items():
            kind = KINDS[code]
            habit: Severity = "error" if self._strict else "warning"
            tensors = sorted({tensor for tensor in cases.values() if tensor})
            findings.append(
                Finding(
                    code=code,
                    severity=habit if kind.severity == "habit" else kind.severity,
                    message=_printable(f"{summary}: {some_of(sorted(cases))}." if cases else summary),
                    hint=kind.hint,
                    tensors=[_printable(tensor) for tensor in tensors[:MAX_NAMES]],
                    count=len(tensors) or len(cases) or 1,
                )
            )
        order = list(KINDS)  # Causes come before their effects.
        return sorted(findings, key=lambda finding: (finding.severity, order.index(finding.code), finding.message))
