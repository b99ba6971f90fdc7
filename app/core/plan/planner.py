"""Make a plan from a spec and a model's headers."""

from collections import Counter
from collections.abc import Sequence

from app.core.errors import Problem
from app.core.hardware import WorkerFacts
from app.core.model.anatomy import Role
from app.core.model.located import LocatedModel, ModelRef
from app.core.plan import sizes
from app.core.plan.draft import Draft, draft_plan
from app.core.plan.findings import Findings
from app.core.plan.fit import least_serving_bytes, plan_serving
from app.core.plan.format_checks import check_save_format
from app.core.plan.groups import plan_modules
from app.core.plan.parallel import Splitter
from app.core.plan.proof_checks import serving_problems
from app.core.plan.recipe_checks import check_recipe, check_template
from app.core.plan.resources import check_versions, check_workers
from app.core.plan.serve_checks import check_serving
from app.core.plan.source_checks import check_source, quantization_of
from app.core.plan.support import check_support, lowest_vllm, plan_schemes
from app.core.plan.types import Output, Plan, SourceModel
from app.core.spec import Spec

_DTYPE_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def make_plan(
    spec: Spec,
    source: LocatedModel,
    wrapper: LocatedModel | None = None,
    workers: Sequence[WorkerFacts] = (),
    calibration_tokens: int | None = None,
    calibration_has_chats: bool = False,
) -> Plan:
    """`calibration_tokens` is about how many tokens the data set holds, where that is known."""
    for model, field in ((source, "model"), (wrapper, "wrapper_from")):
        if model and (how := quantization_of(model.files)):
            message = f"{model.ref.id} is already quantized ({how})."
            hint = "Name the 16-bit model that it was made from."
            return Plan(problems=[Problem(code="already_quantized", message=message, hint=hint, field=field)])

    draft = draft_plan(spec, source.files, wrapper.files if wrapper else None, workers)
    splitter = Splitter(draft)
    parallel_sizes = splitter.valid_sizes()
    weight_bytes = sizes.output_bytes(draft)
    serving = plan_serving(draft, weight_bytes, parallel_sizes)
    downloaded = sum(model.files.tensor_bytes for model in (source, wrapper) if model and model.ref.commit)
    plan = Plan(
        source=_describe_source(draft, source.ref),
        wrapper=wrapper.ref if wrapper else None,
        method=draft.shares[0].method,
        assignment=draft.contents.assignment,
        backend=draft.backend,
        save_format=draft.save_format,
        output=_describe_output(draft, lowest_vllm(draft, splitter)),
        modules=plan_modules(draft),
        schemes=plan_schemes(draft),
        estimate=sizes.estimate(draft, downloaded, least_serving_bytes(draft, weight_bytes)),
        tensor_parallel_sizes=parallel_sizes,
        serving=serving,
        target_vllm=draft.target_vllm,
    )

    findings = Findings()
    check_source(draft, findings)
    check_recipe(draft, calibration_tokens, findings)
    check_template(spec, source.chat_template, calibration_has_chats, findings)
    check_save_format(draft, findings)
    check_support(draft, splitter, findings)
    check_serving(draft, splitter, serving, findings)
    findings.problems += serving_problems(spec, plan)
    check_workers(spec, plan, workers, findings)
    check_versions(source.files.config.get("transformers_version"), workers, findings)
    return plan.model_copy(update={"problems": findings.problems, "warnings": findings.warnings})


def _describe_source(draft: Draft, ref: ModelRef) -> SourceModel:
    files, shape = draft.source.files, draft.dimensions
    by_dtype: Counter[str] = Counter()
    for tensor in files.tensors.values():
        by_dtype[tensor.dtype] += tensor.elements
    dtype = by_dtype.most_common(1)[0][0] if by_dtype else "BF16"
    experts = {item.expert for item in draft.source.linears if item.role is Role.EXPERTS}
    return SourceModel(
        **ref.model_dump(),
        model_type=files.model_type,
        architecture=_architecture(files.config.get("architectures")),
        family=draft.source.family.name,
        dtype=_DTYPE_NAMES.get(dtype, dtype),
        parameters=by_dtype.total(),
        bytes=files.tensor_bytes,
        layers=shape.layers,
        hidden_size=shape.hidden,
        experts=len(experts),
        context_length=shape.context_length,
    )


def _describe_output(draft: Draft, min_vllm: str | None) -> Output:
    contents = draft.contents
    prefixes = set()
    for name in (*contents.carried, *["lm_head"] * bool(contents.head)):
        first, second, *_ = [*name.split("."), ""]
        prefixes.add(f"{first}.{second}.*" if first == "model" else f"{first}.*")
    return Output(
        format=contents.assignment.format,
        model_type=str(contents.config.get("model_type", "")),
        architecture=_architecture(contents.config.get("architectures")),
        prefixes=sorted(prefixes),
        has_vision=contents.has_vision,
        language_model_only="vision_config" in contents.config and not contents.has_vision,
        min_vllm=min_vllm,
    )


def _architecture(stated: object) -> str | None:
    return str(stated[0]) if isinstance(stated, list) and stated else None
