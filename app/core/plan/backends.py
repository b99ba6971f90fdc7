"""What each backend cannot do. `auto` avoids these, and a backend that was asked for is refused with them."""

from collections.abc import Iterator

from app.core.backends import Backend
from app.core.errors import Problem
from app.core.families import Family
from app.core.plan.findings import within
from app.core.schemes import Situation
from app.core.spec import Spec

_WITHOUT_STREAM = "Keep to what a library makes, or to what needs no calibration, such as fp8."


def situation_of(spec: Spec, family: Family, backend: Backend) -> Situation:
    way = "Use backend: auto."
    if "stream" not in family.backends:
        way = f"The stream backend cannot calibrate the {family.name} family. {_WITHOUT_STREAM}"
    return Situation(backend, shares_config=bool(spec.rules or spec.kv_cache), way_to_stream=way)


def backend_obstacles(spec: Spec, family: Family, backend: Backend) -> Iterator[Problem]:
    def obstacle(field: str, message: str, hint: str, code: str = "backend_mismatch") -> Problem:
        return Problem(code=code, message=message, hint=hint, field=field)

    situation = situation_of(spec, family, backend)
    runs_model = backend != "stream" or spec.needs_calibration
    if runs_model and backend not in family.backends and spec.backend == "auto":
        needy = [field for field, method in spec.methods.items() if method.needs_calibration]
        for field in (*needy, *["kv_cache"] * bool(spec.kv_cache)):
            message = f"`{field}` needs calibration, which the stream backend cannot do for the {family.name} family."
            yield obstacle(field, message, "Remove it." if field == "kv_cache" else _WITHOUT_STREAM)
    elif runs_model and backend not in family.backends:
        yield obstacle("backend", f"{backend} does not support the {family.name} family.", "Use backend: auto.")
    if spec.gpus > 1 and backend != "gptqmodel":
        message = f"{backend} works on one GPU, so the others would stand idle."
        yield obstacle("gpus", message, "Set gpus to 1. Only GPTQ through gptqmodel uses several.", "gpus_unused")
    if spec.trust_remote_code and backend == "stream" and runs_model:
        message = "The stream backend runs transformers' own layers, never a model's code."
        yield obstacle("trust_remote_code", message, "Remove trust_remote_code, or use backend: auto.")
    for field in ("rules", "kv_cache"):
        if getattr(spec, field) and backend != "stream":
            yield obstacle(field, f"Only the stream backend takes `{field}`.", situation.way_to_stream)
    for field, method in spec.methods.items():
        for problem in method.obstacles(situation):
            at_fault = field if spec.backend == "auto" else "backend"
            yield within(field, problem) if problem.field else problem.model_copy(update={"field": at_fault})
