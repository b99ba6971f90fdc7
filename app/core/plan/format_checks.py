"""Can the checkpoint be saved as asked, and served as asked?"""

from contextlib import suppress

from app.core.families import FAMILIES
from app.core.model.anatomy import Role
from app.core.model.dimensions import dimensions_of
from app.core.model.naming import Namespace
from app.core.plan.draft import Draft, is_older
from app.core.plan.findings import Findings
from app.core.plan.parallel import Splitter, kv_cache_bytes
from app.core.plan.types import Serving
from app.core.text import format_bytes, some_of


def check_save_format(draft: Draft, findings: Findings) -> None:
    family, model_type = draft.source.family, draft.source.files.model_type
    if draft.save_format == "full_wrapper" and family.wrapper is None:
        wrapped = " and ".join(other.name for other in FAMILIES if other.wrapper)
        message = f"full_wrapper is for {wrapped} only, and this model's type is `{model_type}`."
        findings.refuse("full_wrapper_unsupported", "save_format", message, "Use save_format: native or auto.")
    elif draft.wrapper is not None:
        _check_wrapper(draft, findings)
    if draft.contents.naming.namespace is Namespace.TEXT and family.text_architecture is None:
        message = f"The class of the language model inside `{model_type}` is not known."
        findings.refuse("text_only_unsupported", "modules.text_only", message, "Remove modules.text_only.")

    if draft.target_vllm and is_older(draft.target_vllm, draft.min_vllm):
        wrapper_helps = not is_older(draft.target_vllm, family.min_vllm)
        findings.refuse(
            "vllm_too_old",
            "save_format" if wrapper_helps else "serve.vllm_version",
            f"The target is vLLM {draft.target_vllm}, and {'text-only ' * wrapper_helps}{family.name} is known to load "
            f"only from {draft.min_vllm} on.",
            "Use save_format: full_wrapper or auto."
            if wrapper_helps
            else f"Serve with vLLM {draft.min_vllm} or later.",
        )


def check_serving(draft: Draft, splitter: Splitter, serving: Serving, findings: Findings) -> None:
    serve, family, context = draft.spec.serve, draft.source.family, _longest_context(draft)
    size = serve.tensor_parallel_size
    if obstacle := splitter.obstacle(size):
        message = f"Tensor parallel {size} cannot load this checkpoint: {obstacle}."
        hint = f"Use one of {some_of(splitter.valid_sizes(), 12)}."
        findings.refuse("invalid_tensor_parallel_size", "serve.tensor_parallel_size", message, hint)
    if context and draft.max_model_len > context:
        message = f"max_model_len {draft.max_model_len:,} exceeds the model's context of {context:,}."
        findings.refuse("context_exceeded", "serve.max_model_len", message, f"Set it to {context} or less.")
    if serve.dtype == "float16" and not family.float16_safe:
        message = f"{family.name} overflows in float16, so vLLM refuses to serve it that way."
        findings.refuse("dtype_overflows", "serve.dtype", message, "Use bfloat16, or remove serve.dtype.")
    cache = kv_cache_bytes(draft.dimensions, draft.max_model_len, size)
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
        if fit.memory_gib == serve.gpu_memory_gib and (fit.cards is None or fit.cards > size):
            findings.refuse(
                "does_not_fit",
                "serve.tensor_parallel_size",
                f"The weights and {held} of cache exceed vLLM's share of {size} x {fit.memory_gib:g} GiB.",
                f"Use tensor_parallel_size {fit.cards}, or lower {smaller}."
                if fit.cards
                else f"Use larger GPUs, or lower {smaller}.",
            )


def _longest_context(draft: Draft) -> int | None:
    """With the stretch of a scaled RoPE, as vLLM derives it."""
    config, context = draft.source.files.text_config, draft.dimensions.context_length
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if context and isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("yarn", "linear", "dynamic"):
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            return max(context, int(float(rope.get("original_max_position_embeddings", context)) * rope["factor"]))
    return context


def _check_wrapper(draft: Draft, findings: Findings) -> None:
    wrapper, family = draft.wrapper, draft.source.family
    assert wrapper is not None
    if draft.save_format != "full_wrapper":
        message = "wrapper_from applies only to full_wrapper, and this checkpoint would be saved as native."
        findings.refuse(
            "wrapper_unused", "wrapper_from", message, "Set save_format: full_wrapper, or remove wrapper_from."
        )
        return
    hidden = dimensions_of(wrapper).hidden
    if wrapper.family is not family or not wrapper.composite or not wrapper.tensors_of(Role.VISION):
        reason = f"it is `{wrapper.files.model_type}`, not a composite {family.name} model with vision weights"
    elif hidden != draft.dimensions.hidden:
        reason = f"its hidden size is {hidden} and the source's is {draft.dimensions.hidden}"
    elif not any(item.lent for item in draft.contents.carried.values()):
        reason = "the source already has all that it could lend"
    else:
        return
    message = f"{draft.spec.wrapper_from} cannot wrap this model: {reason}."
    hint = "Name the composite model that the source was taken from, or remove wrapper_from."
    findings.refuse("wrapper_mismatch", "wrapper_from", message, hint)
