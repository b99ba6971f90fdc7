"""What each backend cannot do. `auto` avoids these, and a backend that was asked for is refused with them."""

from collections.abc import Iterator

from app.core.backends import Backend
from app.core.errors import Problem
from app.core.families import Family
from app.core.plan.findings import within
from app.core.schemes import Situation
from app.core.spec import Spec


def backend_obstacles(spec: Spec, family: Family, backend: Backend) -> Iterator[Problem]:
    def obstacle(field: str, message: str, hint: str, code: str = "backend_mismatch") -> Problem:
        return Problem(code=code, message=message, hint=hint, field=field)

    if backend not in family.backends:
        yield obstacle("backend", f"{backend} does not support the {family.name} family.", "Use backend: auto.")
    if spec.gpus > 1 and backend != "gptqmodel":
        message = f"{backend} works on one GPU, so the others would stand idle."
        yield obstacle("gpus", message, "Set gpus to 1. Only GPTQ through gptqmodel uses several.", "gpus_unused")
    if spec.trust_remote_code and backend == "stream":
        message = "The stream backend runs transformers' own layers, never a model's code."
        yield obstacle("trust_remote_code", message, "Remove trust_remote_code, or use backend: auto.")
    for problem in spec.method.obstacles(Situation(backend)):
        yield within("method", problem) if problem.field else problem.model_copy(update={"field": "backend"})
