"""What each backend cannot do. `auto` avoids these, and a backend that was asked for is refused with them."""

from collections.abc import Iterator

from app.core.errors import Problem
from app.core.model.families import Family
from app.core.spec import Gptq, Spec
from app.core.spec.recipe import Backend

_ONLY_FORMAT = {"gptqmodel": "gptq", "llmcompressor": "compressed-tensors"}


def backend_obstacles(spec: Spec, family: Family, backend: Backend) -> Iterator[Problem]:
    def obstacle(field: str, message: str, hint: str, code: str = "backend_mismatch") -> Problem:
        return Problem(code=code, message=message, hint=hint, field=field)

    method = spec.method
    if backend not in family.backends:
        yield obstacle("backend", f"{backend} does not support the {family.name} family.", "Use backend: auto.")
    if spec.gpus > 1 and backend != "gptqmodel":
        message = f"{backend} works on one GPU, so the others would stand idle."
        yield obstacle("gpus", message, "Set gpus to 1. Only GPTQ through gptqmodel uses several.", "gpus_unused")
    if spec.trust_remote_code and backend == "stream":
        message = "The stream backend runs transformers' own layers, never a model's code."
        yield obstacle("trust_remote_code", message, "Remove trust_remote_code, or use backend: auto.")
    if not isinstance(method, Gptq):
        if backend == "gptqmodel":
            yield obstacle("backend", "GPTQModel cannot make NVFP4.", "Use backend: auto.")
        return
    if method.format and method.format != _ONLY_FORMAT.get(backend, method.format):
        yield obstacle(
            "method.format", f"{backend} writes only the {_ONLY_FORMAT[backend]} format.", "Remove method.format."
        )
    if backend != "stream":
        instead = "use backend: stream" if "stream" in family.backends else "choose a family that it supports"
        asked = {"qep": method.qep or None, "scale_search": method.scale_search, "act_order": method.act_order}
        for option in (option for option, value in asked.items() if value is not None):
            message = f"method.{option} needs the stream backend; {backend} would ignore it."
            yield obstacle(f"method.{option}", message, f"Remove it, or {instead}.")
