"""A spec with its open choices made: method, backend, format and contents."""

from collections.abc import Sequence
from dataclasses import dataclass

from app.core.assignment import Assignment, Group
from app.core.backends import Backend
from app.core.hardware import Stage, WorkerFacts
from app.core.model.anatomy import Anatomy, Linear, dissect
from app.core.model.contents import Contents
from app.core.model.dimensions import Dimensions, dimensions_of
from app.core.model.files import ModelFiles
from app.core.model.naming import Naming, namespace_for
from app.core.model.selection import PATTERN_SECONDS, Selection, fused_layers, select_modules
from app.core.plan.backends import backend_obstacles, situation_of
from app.core.plan.shares import Share, shares_of
from app.core.plan.versions import is_older, oldest_version
from app.core.spec import Spec
from app.core.spec.recipe import SaveFormat

DEFAULT_CONTEXT = 8192


@dataclass(frozen=True)
class Draft:
    spec: Spec
    source: Anatomy
    wrapper: Anatomy | None
    dimensions: Dimensions
    selection: Selection
    shares: list[Share]  # The first is that of the spec's own `method`.
    backend: Backend
    save_format: SaveFormat
    contents: Contents
    target_vllm: str | None

    @property
    def quantized(self) -> list[Linear]:
        return self.contents.quantized

    @property
    def used_shares(self) -> list[Share]:
        """Rules may take every module, and leave the spec's own method with none."""
        return [share for share in self.shares if share.modules]

    @property
    def max_model_len(self) -> int:
        return self.spec.serve.max_model_len or min(self.dimensions.context_length or DEFAULT_CONTEXT, DEFAULT_CONTEXT)


def draft_plan(
    spec: Spec, files: ModelFiles, wrapper_files: ModelFiles | None, workers: Sequence[WorkerFacts]
) -> Draft:
    source = dissect(files)
    wrapper = dissect(wrapper_files) if wrapper_files else None
    selection = select_modules(source, spec.modules, PATTERN_SECONDS, spec.rules)
    target_vllm = spec.serve.vllm_version or oldest_version(workers, Stage.VERIFY, "vllm")
    save_format = _resolve_save_format(spec, source, target_vllm)
    naming = Naming(source, namespace_for(source, save_format, spec.modules.text_only))
    backend = _resolve_backend(spec, source)
    shares = shares_of(spec, selection, situation_of(spec, source.family, backend))
    groups = [Group(method=share.method, layers=fused_layers(share.modules)) for share in shares if share.modules]
    # With nothing to quantize the plan is refused, but it is still described by its method.
    assignment = Assignment(groups=groups or [Group(method=shares[0].method, layers=[])], kv_cache=spec.kv_cache)
    return Draft(
        spec=spec,
        source=source,
        wrapper=wrapper,
        dimensions=dimensions_of(source),
        selection=selection,
        shares=shares,
        backend=backend,
        save_format=save_format,
        contents=Contents(naming, assignment, wrapper if save_format == "full_wrapper" else None),
        target_vllm=target_vllm,
    )


def _resolve_backend(spec: Spec, source: Anatomy) -> Backend:
    if spec.backend != "auto":
        return spec.backend
    family = source.family
    # What needs no calibration never runs the model, so the stream backend can make it for any family.
    backends: tuple[Backend, ...] = (
        (*family.backends, "stream") if spec.needs_calibration else ("stream", *family.backends)
    )
    return min(backends, key=lambda backend: len(list(backend_obstacles(spec, family, backend))))


def _resolve_save_format(spec: Spec, source: Anatomy, target_vllm: str | None) -> SaveFormat:
    if spec.save_format != "auto":
        return spec.save_format
    family = source.family
    if family.wrapper is None or target_vllm is None or (source.composite and not spec.modules.text_only):
        return "native"
    loads_native = not is_older(target_vllm, family.wrapper.text_only_since_vllm)
    return "native" if loads_native or is_older(target_vllm, family.min_vllm or "0") else "full_wrapper"
