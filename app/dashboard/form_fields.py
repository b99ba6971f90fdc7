"""The spec fields that the form has a control for. All others are written as YAML beneath them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import NoneType
from typing import Any, Literal, get_args

from app.core.backends import Backend
from app.core.proof.evaluation import SUITE_TITLES
from app.core.schemes import METHODS
from app.core.spec.proof import WorkloadName
from app.core.spec.recipe import SaveFormat


@dataclass(frozen=True)
class Field:
    path: str
    label: str
    kind: Literal["text", "number", "numbers", "lines", "rules", "choice", "choices", "flag"] = "number"
    help: str = ""
    unset: str = ""
    """What the empty control shows, where the spec's default is not a value."""
    options: Mapping[Any, str] = field(default_factory=dict)
    methods: tuple[str, ...] = ()
    """The values of `method.type` that have it, if not all do."""
    wide: bool = False


@dataclass(frozen=True)
class Group:
    title: str
    about: str
    fields: list[Field]
    switch: str | None = None
    """The spec's section, where it can be turned off."""


def _named(*values: object) -> dict[object, str]:
    return {value: str(value) for value in values}


def _method_fields() -> list[Field]:
    """A control for each field that a method gives a title. Methods that share a field's name share its control."""
    controls: dict[str, Field] = {}
    for kind, method in METHODS.items():
        for name, info in method.model_fields.items():
            if info.title:
                control = controls.setdefault(name, _control_for(f"method.{name}", info.title, info.annotation))
                controls[name] = replace(control, methods=(*control.methods, kind))
    return sorted(controls.values(), key=lambda control: control.kind == "flag")


def _control_for(path: str, title: str, annotation: Any) -> Field:
    if annotation is bool:
        return Field(path, title, "flag")
    options: dict[object, str] = {}
    for member in get_args(annotation) if NoneType in get_args(annotation) else (annotation,):
        if member is NoneType:
            options = {None: "auto", **options}
        else:
            options |= {True: "on", False: "off"} if member is bool else _named(*get_args(member))
    return Field(path, title, "choice" if options else "number", options=options)


GROUPS = [
    Group("Model", "What to quantize.", [
        Field("model", "Model", "text", "A Hub id or URL, or a folder on the server.", "owner/name", wide=True),
        Field("revision", "Revision", "text", unset="main"),
    ]),
    Group("Method", "Only what vLLM loads is offered.", [
        Field("method.type", "Method", "choice", options={kind: method.title for kind, method in METHODS.items()}),
        *_method_fields(),
        Field("kv_cache", "KV cache", "choice", "FP8 halves it.", options={None: "16-bit", "fp8": "FP8"}),
        Field("modules.preset", "Modules", "choice", options={"all_linear": "All linear", "mlp_only": "MLPs only"}),
        Field("backend", "Backend", "choice", options=_named("auto", *get_args(Backend))),
        Field("save_format", "Save as", "choice", options=_named("auto", *get_args(SaveFormat))),
        Field("modules.ignore", "Leave alone", "lines", "One a line: part of a name, a glob, or `re:` and a pattern."),
        Field("rules", "Rules", "rules", "One a line: patterns, `->` and a method, as in `self_attn lm_head -> fp8`."),
        Field("modules.text_only", "Text only", "flag", "Take only the language model of a composite."),
    ]),
    Group("Calibration", "Text like what the model will serve.", [
        Field("calibration.dataset", "Data set", "text", "A Hub data set, an upload or a file on the server.",
              wide=True),
        Field("calibration.column", "Column", "text", unset="auto"),
        Field("calibration.config", "Config", "text", unset="default"),
        Field("calibration.samples", "Samples"),
        Field("calibration.max_length", "Tokens in each"),
    ]),
    Group("Serving", "Where it will run. This shapes the serve command.", [
        Field("serve.max_model_len", "Context length", unset="auto"),
        Field("serve.tensor_parallel_size", "Tensor parallel"),
        Field("serve.gpu", "GPU", "text", "A name such as `H100`, or a compute capability.", "any"),
        Field("serve.gpu_memory_gib", "GiB on each GPU", unset="any"),
        Field("serve.dtype", "Data type", "choice", options=_named("auto", "float16", "bfloat16")),
        Field("serve.vllm_version", "vLLM version", "text", unset="the workers'"),
    ]),
    Group("Quality gate", "Compare with the original on held-out text. Without it the build is not verified.", [
        Field("verify.max_perplexity_ratio", "Perplexity ratio, at most"),
        Field("verify.min_top1_agreement", "Top-1 agreement, at least"),
        Field("verify.max_kl_divergence", "KL divergence, at most"),
        Field("verify.samples", "Held-out samples"),
        Field("verify.max_length", "Held-out length"),
    ], switch="verify"),
    Group("Benchmark", "Throughput and latency under load.", [
        Field("benchmark.concurrency", "Requests at once", "numbers", wide=True),
        Field("benchmark.output_tokens", "Output tokens", "numbers"),
        Field("benchmark.workloads", "Workloads", "choices", options=_named(*get_args(WorkloadName))),
        Field("benchmark.compare_original", "Benchmark the original too", "flag"),
    ], switch="benchmark"),
    Group("Coding scores", "pass@1, with the answers run in a sandbox.", [
        Field("evaluate.suites", "Suites", "choices", options=SUITE_TITLES),
        Field("evaluate.limit", "Tasks of each", unset="all"),
        Field("evaluate.compare_original", "Score the original too", "flag"),
    ], switch="evaluate"),
]  # fmt: skip
FIELDS = {field.path: field for group in GROUPS for field in group.fields}
SWITCHES = [group.switch for group in GROUPS if group.switch]
