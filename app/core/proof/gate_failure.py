"""Why a checkpoint failed its gate, and what to do next."""

from app.core.errors import QuantkilnError
from app.core.proof.verification import Limit, ProbeName, Verification

# Measured: quantization noise leaves half or more, and misread weights next to nothing. See docs/verification.md.
_BROKEN_AGREEMENT = 0.2

_LIMIT_FIELDS = {
    "perplexity_ratio": "verify.max_perplexity_ratio",
    "top1_agreement": "verify.min_top1_agreement",
    "kl_divergence": "verify.max_kl_divergence",
}
_DECODING_HINT = "The weights score well, so suspect decoding: retry with serve.enforce_eager, or with another vLLM."
_PROBE_HINTS: dict[ProbeName, str] = {
    "finite": "Set serve.dtype to bfloat16: float16 overflows in many models. If it is set already, report a bug.",
    "generation": _DECODING_HINT,
    "repetition": _DECODING_HINT,
    "chat_template": "Check the source's chat template and tokenizer files, and that vLLM's transformers reads them.",
    "image": "Check the source's vision weights and processor files, or set modules.text_only.",
    "tool_calls": "Set serve.tool_call_parser to the parser for this model's template, or to null.",
    "reasoning": "Set serve.reasoning_parser to the parser for this model's template, or to null.",
}


def gate_failure(report: Verification) -> QuantkilnError | None:
    misses = [limit for limit in report.limits if not limit.passed]
    failed = [probe for probe in report.probes if probe.status == "failed"]
    if misses:
        message = f"The checkpoint is too far from the original: {'; '.join(map(_describe, misses))}."
        field = _LIMIT_FIELDS[misses[0].name]
        if (report.top1_agreement or 0) < _BROKEN_AGREEMENT:
            hint = (
                f"This is beyond quantization noise: {report.engine} is likely reading the weights wrongly. "
                "Check the audit and the log, and retry on another version of it or with another backend."
            )
        else:
            hint = (
                "Use more calibration samples, a smaller group size, 8 bits or `modules.preset: mlp_only`. "
                f"If the loss is acceptable, relax {field}."
            )
        return QuantkilnError("quality_gate_failed", message, hint, field)
    if failed:
        message = " ".join(f"The {probe.name} probe failed. {probe.detail}" for probe in failed[:3])
        return QuantkilnError("probe_failed", message, _PROBE_HINTS[failed[0].name])
    return None


def _describe(limit: Limit) -> str:
    if limit.name == "top1_agreement":
        return f"top-1 agreement is {limit.value:.1%}, below the limit of {limit.limit:.1%}"
    label = "the perplexity ratio" if limit.name == "perplexity_ratio" else "KL divergence"
    return f"{label} is {limit.value:.5g}, above the limit of {limit.limit:g}"
