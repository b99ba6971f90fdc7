"""Can the checkpoint be served with the layout, context and memory that the spec asks for?"""

from contextlib import suppress
from typing import Any

from app.core.hardware import GENERATIONS
from app.core.plan.draft import Draft
from app.core.plan.findings import Findings
from app.core.plan.fit import kv_cache_bytes
from app.core.plan.parallel import Splitter
from app.core.plan.types import Serving
from app.core.plan.versions import is_older
from app.core.text import format_bytes, some_of

# For these kinds of RoPE, vLLM takes the config's context to be stretched already.
_ALREADY_STRETCHED = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
_YARN_UNSTRETCHED_SINCE_VLLM = "0.30"


def check_serving(draft: Draft, splitter: Splitter, serving: Serving, findings: Findings) -> None:
    serve, family = draft.spec.serve, draft.source.family
    _check_layout(draft, splitter, findings)
    _check_expert_shares(draft, findings)
    _check_context(draft, findings)
    if serve.dtype == "float16" and not family.float16_safe:
        message = f"{family.name} overflows in float16, so vLLM refuses to serve it that way."
        findings.refuse("dtype_overflows", "serve.dtype", message, "Use bfloat16, or remove serve.dtype.")
    if serve.dtype == "bfloat16" and (serve.compute_capability or GENERATIONS["Ampere"]) < GENERATIONS["Ampere"]:
        message = f"{serve.gpu} has no bfloat16, which came with Ampere."
        findings.refuse("scheme_unsupported", "serve.dtype", message, "Use float16, or remove serve.dtype.")
    _check_memory(draft, serving, findings)


def _check_layout(draft: Draft, splitter: Splitter, findings: Findings) -> None:
    size = draft.spec.serve.tensor_parallel_size
    if obstacle := splitter.obstacle(size):
        hint = f"Use one of {some_of(splitter.valid_sizes(), 12)}."
        if changes := splitter.changes_that_allow(size):
            settings = " and ".join(f"{field} to {value}" for field, value in changes.items())
            hint += f" Or set {settings}, which allows {size}."
        message = f"Tensor parallel {size} cannot load this checkpoint: {obstacle}."
        findings.refuse("invalid_tensor_parallel_size", "serve.tensor_parallel_size", message, hint)


def _check_expert_shares(draft: Draft, findings: Findings) -> None:
    """This is only a warning, because the kernel that vLLM chooses depends on its version and on the GPU."""
    size = draft.spec.serve.tensor_parallel_size
    for share in draft.shares:
        widths = {item.columns for item in share.modules if item.expert is not None and item.in_vllm.split == "row"}
        for inner in sorted(width // size for width in widths):
            if fault := share.method.treatment().scheme.misread_experts(inner):
                field, value = next(share.method.finer_variants(), (None, None))
                findings.warn(
                    "experts_misread",
                    f"{share.field}.{field}" if field else share.field,
                    f"Each GPU would hold {inner} of an expert's width in {share.method.label}. With that, {fault}, "
                    "and reports no error.",
                    f"Set {share.field}.{field} to {value}." if field else "Use another tensor-parallel size.",
                )


def _check_context(draft: Draft, findings: Findings) -> None:
    context = _longest_context(draft)
    if context is None:
        message = (
            f"The config states no context length, so it is not known whether vLLM allows {draft.max_model_len:,}."
        )
        findings.warn("context_unknown", "serve.max_model_len", message, "Add max_position_embeddings to config.json.")
    elif draft.max_model_len > context:
        message = f"max_model_len {draft.max_model_len:,} exceeds the model's context of {context:,}."
        hint = f"Set it to {context} or less. For a longer context, raise max_position_embeddings in config.json."
        findings.refuse("context_exceeded", "serve.max_model_len", message, hint)


def _longest_context(draft: Draft) -> int | None:
    """The most that vLLM allows, which a scaled RoPE may stretch."""
    config, context = draft.source.files.text_config, draft.dimensions.context_length
    rope: Any = config.get("rope_scaling") or config.get("rope_parameters")
    if context is None or not isinstance(rope, dict) or not draft.source.family.stretches_context:
        return context
    kind = rope.get("rope_type", rope.get("type"))
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        if kind == "yarn" and draft.target_vllm and is_older(draft.target_vllm, _YARN_UNSTRETCHED_SINCE_VLLM):
            return int(float(rope.get("original_max_position_embeddings", context)) * rope["factor"])
        if kind not in _ALREADY_STRETCHED:
            return int(float(context) * rope["factor"])
    return context


def _check_memory(draft: Draft, serving: Serving, findings: Findings) -> None:
    serve = draft.spec.serve
    size = serve.tensor_parallel_size
    cache = kv_cache_bytes(draft, size, serve.memory_gib)
    if (given := serve.kv_cache_memory_bytes) and given < cache:
        findings.refuse(
            "kv_cache_too_small",
            "serve.kv_cache_memory_bytes",
            f"One request of {draft.max_model_len:,} tokens needs {format_bytes(cache)} of KV cache on each GPU, "
            f"and serve.kv_cache_memory_bytes gives {format_bytes(given)}.",
            "Raise it, or lower serve.max_model_len.",
        )
    smaller = "kv_cache_memory_bytes" if given else "max_model_len"
    held = format_bytes(given) if given else f"{draft.max_model_len:,} tokens"
    for fit in serving.cards:
        if fit.memory_gib == serve.memory_gib and (fit.cards is None or fit.cards > size):
            more = f"tensor_parallel_size {fit.cards}" if fit.cards else "larger GPUs"
            findings.refuse(
                "does_not_fit",
                "serve.tensor_parallel_size",
                f"The weights and {held} of cache exceed vLLM's share of {size} x {fit.memory_gib:g} GiB.",
                f"Use {more}, or lower {smaller}.",
            )
