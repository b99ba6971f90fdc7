"""Which GPUs, and which versions of vLLM, run what a plan makes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from packaging.version import Version

from app.core.hardware import GENERATIONS, generation_of
from app.core.model.anatomy import Role
from app.core.plan.draft import Draft
from app.core.plan.findings import Findings
from app.core.plan.parallel import Splitter
from app.core.plan.shares import Share
from app.core.plan.sizes import packed_bytes
from app.core.plan.types import SchemePlan
from app.core.plan.versions import is_older
from app.core.schemes import METHODS, Method, Situation, kv_cache
from app.core.schemes.scheme import Support

# vLLM reads a format for each config group from these versions on, for dense layers and for experts.
_SEVERAL_GROUPS_SINCE_VLLM = {False: "0.10.2", True: "0.13"}


@dataclass(frozen=True)
class _Floor:
    """Something about the checkpoint that vLLM loads only from some version on."""

    version: str
    what: str
    field: str = "serve.vllm_version"
    hint: str | None = None


def plan_schemes(draft: Draft) -> list[SchemePlan]:
    plans = []
    for share in draft.used_shares:
        scheme, size = share.method.treatment().scheme, packed_bytes(draft, share.modules)
        plan = _describe(share.method.label, _support_of(share), len(share.modules), size)
        plan.arithmetic, plan.parameters = scheme.arithmetic, sum(item.elements for item in share.modules)
        plans.append(plan)
    if scales := len(draft.contents.added):
        plans.append(_describe(kv_cache.LABEL, _cache_support(draft), scales // len(kv_cache.PARTS), 4 * scales))
    return plans


def lowest_vllm(draft: Draft, splitter: Splitter) -> str | None:
    """None where the family is not known: a scheme's own floor says nothing about the model's class."""
    if draft.source.family.min_vllm is None:
        return None
    return max((floor.version for floor in _floors(draft, splitter)), key=Version)


def check_support(draft: Draft, splitter: Splitter, findings: Findings) -> None:
    floor = max(_floors(draft, splitter), key=lambda floor: Version(floor.version), default=None)
    if floor and draft.target_vllm and is_older(draft.target_vllm, floor.version):
        message = (
            f"The target is vLLM {draft.target_vllm}, and {floor.what} is known to load only from {floor.version} on."
        )
        findings.refuse(
            "vllm_too_old", floor.field, message, floor.hint or f"Serve with vLLM {floor.version} or later."
        )
    for share in draft.used_shares:
        support = _support_of(share)
        _check_gpu(draft, share.field, share.method.label, support, findings)
        _check_head(draft, share, support, findings)
        served_in = draft.spec.serve.dtype
        source_is_float16 = draft.source.files.tensors[share.modules[0].tensor].dtype == "F16"
        if not support.float16 and (served_in == "float16" or (served_in == "auto" and source_is_float16)):
            message = f"vLLM's kernels for {share.method.label} take only bfloat16 activations."
            findings.refuse("scheme_unsupported", "serve.dtype", message, "Set serve.dtype to bfloat16.")
    if draft.contents.added:
        _check_gpu(draft, "kv_cache", kv_cache.LABEL, _cache_support(draft), findings)


def _support_of(share: Share) -> Support:
    """What the share's dense layers and its experts both have."""
    scheme = share.method.treatment().scheme
    each = [scheme.support(experts) for experts in {item.role is Role.EXPERTS for item in share.modules}]
    return Support(
        max((support.min_vllm for support in each), key=Version),
        runs_from=max(support.runs_from for support in each),
        native_from=max(support.native_from for support in each),
        runs_below=min(support.runs_below for support in each),
        head_since_vllm=scheme.support(experts=False).head_since_vllm,
        float16=all(support.float16 for support in each),
        weights_only_since_vllm=each[0].weights_only_since_vllm,
    )


def _cache_support(draft: Draft) -> Support:
    return replace(kv_cache.SUPPORT, min_vllm=draft.source.family.cache_scales_since_vllm)


def _describe(label: str, support: Support, modules: int, size: int) -> SchemePlan:
    return SchemePlan(
        label=label,
        modules=modules,
        bytes=size,
        min_vllm=support.min_vllm,
        min_compute_capability=support.runs_from,
        below_compute_capability=None if math.isinf(support.runs_below) else support.runs_below,
        native_on=[name for name, start in GENERATIONS.items() if support.is_native_on(start)],
        weights_only_on=[
            name for name, start in GENERATIONS.items() if support.runs_on(start) and not support.is_native_on(start)
        ],
    )


def _floors(draft: Draft, splitter: Splitter) -> Iterator[_Floor]:
    family, contents = draft.source.family, draft.contents
    if family.min_vllm:
        yield _Floor(family.min_vllm, family.name)
    if family.wrapper and "text_config" not in contents.config:
        wrapper_helps = not is_older(draft.target_vllm or "0", family.min_vllm or "0")
        remedy = ("save_format", "Use save_format: full_wrapper or auto.") if wrapper_helps else ()
        yield _Floor(family.wrapper.text_only_since_vllm, f"text-only {family.name}", *remedy)
    for share in draft.used_shares:
        support = _support_of(share)
        yield _Floor(support.min_vllm, share.method.label)
        capability = draft.spec.serve.compute_capability
        if support.weights_only_since_vllm and capability and not support.is_native_on(capability):
            yield _Floor(support.weights_only_since_vllm, f"{share.method.label} on {draft.spec.serve.gpu}")
        if contents.head in share.modules:
            since = filter(None, (support.head_since_vllm, family.head_since_vllm))
            yield from (_Floor(version, f"lm_head in {share.method.label}") for version in since)
    if len(contents.assignment.groups) > 1 or contents.head:
        has_experts = any(linear.role is Role.EXPERTS for linear in draft.quantized)
        yield _Floor(_SEVERAL_GROUPS_SINCE_VLLM[has_experts], "a checkpoint with rules")
    if contents.added:
        yield _Floor(family.cache_scales_since_vllm, f"{family.name} with an {kv_cache.LABEL}")
    size = draft.spec.serve.tensor_parallel_size
    yield from (_Floor(version, f"this split over {size} GPUs") for version in splitter.padding_versions(size))


def _check_gpu(draft: Draft, field: str, label: str, support: Support, findings: Findings) -> None:
    serve = draft.spec.serve
    if (capability := serve.compute_capability) is None or support.is_native_on(capability):
        return
    gpu = f"{serve.gpu} ({generation_of(capability)})"
    native = [kind for kind, method in METHODS.items() if _is_native(method, capability)]
    instead = f"use one of {', '.join(native)}, which this GPU runs in full" if native else "serve it unquantized"
    if field == "kv_cache":
        instead = "remove kv_cache"
    if support.runs_on(capability):
        message = f"On {gpu}, vLLM keeps the activations of {label} in 16 bits. It saves memory, but not arithmetic."
        findings.warn(
            "weights_only", field, message, f"Serve on {generation_of(support.native_from)} or later, or {instead}."
        )
    else:
        needs = f"{generation_of(support.runs_from)} or later"
        if capability >= support.runs_below:
            needs = f"a GPU older than {generation_of(support.runs_below)}"
        findings.refuse(
            "scheme_unsupported", field, f"vLLM cannot run {label} on {gpu}.", f"Serve on {needs}, or {instead}."
        )


def _is_native(method: type[Method], capability: float) -> bool:
    usual = method(type=method.kind()).resolve(Situation("stream"))
    return usual.treatment().scheme.support(experts=False).is_native_on(capability)


def _check_head(draft: Draft, share: Share, support: Support, findings: Findings) -> None:
    family, head = draft.source.family, draft.contents.head
    if head is None or head not in share.modules:
        return
    remove = "Add lm_head to modules.ignore, or take it out of the rule."
    if family.head_since_vllm is None:
        message = (
            f"vLLM takes the logits of {family.name} from its embeddings, so it would not use a quantized lm_head."
        )
        findings.refuse("scheme_unsupported", "rules", message, remove)
    elif not family.known and draft.source.ties_head:
        message = "The head is tied, and for a model of no known family vLLM may go on using the embeddings for it."
        findings.refuse("scheme_unsupported", "rules", message, remove)
    elif support.head_since_vllm is None:
        message = f"vLLM cannot load lm_head in {share.method.label}."
        findings.refuse(
            "scheme_unsupported", share.field, message, f"Give lm_head a rule of its own before it. {remove}"
        )
    elif head.tensor == draft.source.embeddings:
        message = "The model ties lm_head to its embeddings. A quantized copy is added, so the checkpoint grows."
        findings.warn("head_untied", "rules", message, f"{remove} Keep it only for faster decoding.")
