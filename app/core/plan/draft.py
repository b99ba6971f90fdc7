"""A spec with its open choices made: method, backend, format and contents."""

from collections.abc import Sequence
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from app.core.assignment import Assignment, Group
from app.core.backends import Backend
from app.core.hardware import Stage, WorkerFacts
from app.core.model.anatomy import Anatomy, Linear, Role, dissect
from app.core.model.contents import Contents
from app.core.model.dimensions import Dimensions, dimensions_of
from app.core.model.files import ModelFiles
from app.core.model.naming import Naming, namespace_for
from app.core.model.selection import PATTERN_SECONDS, Selection, fused_layers, select_modules
from app.core.plan.backends import backend_obstacles
from app.core.schemes import Method, Situation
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
    method: Method
    backend: Backend
    save_format: SaveFormat
    contents: Contents
    target_vllm: str | None

    @property
    def quantized(self) -> list[Linear]:
        return self.contents.quantized

    @property
    def max_model_len(self) -> int:
        return self.spec.serve.max_model_len or min(self.dimensions.context_length or DEFAULT_CONTEXT, DEFAULT_CONTEXT)

    @property
    def min_vllm(self) -> str:
        family = self.source.family
        bare = family.wrapper is not None and "text_config" not in self.contents.config
        return family.wrapper.text_only_since_vllm if family.wrapper and bare else family.min_vllm


def draft_plan(
    spec: Spec, files: ModelFiles, wrapper_files: ModelFiles | None, workers: Sequence[WorkerFacts]
) -> Draft:
    source = dissect(files)
    wrapper = dissect(wrapper_files) if wrapper_files else None
    selection = select_modules(source, spec.modules, PATTERN_SECONDS)
    target_vllm = spec.serve.vllm_version or oldest_version(workers, Stage.VERIFY, "vllm")
    save_format = _resolve_save_format(spec, source, target_vllm)
    naming = Naming(source, namespace_for(source, save_format, spec.modules.text_only))
    backend = _resolve_backend(spec, source)
    method = spec.method.resolve(situation_of(backend, selection.quantized))
    assignment = Assignment(groups=[Group(method=method, layers=fused_layers(selection.quantized))])
    return Draft(
        spec=spec,
        source=source,
        wrapper=wrapper,
        dimensions=dimensions_of(source),
        selection=selection,
        method=method,
        backend=backend,
        save_format=save_format,
        contents=Contents(naming, assignment, wrapper if save_format == "full_wrapper" else None),
        target_vllm=target_vllm,
    )


def situation_of(backend: Backend, modules: Sequence[Linear]) -> Situation:
    widths = frozenset(linear.columns for linear in modules)
    return Situation(backend, widths, has_experts=any(linear.role is Role.EXPERTS for linear in modules))


def is_older(version: str, other: str) -> bool:
    """By release numbers alone, so that 0.26.0rc1+cpu counts as 0.26. What cannot be read is not older."""
    try:
        return Version(Version(version).base_version) < Version(Version(other).base_version)
    except InvalidVersion:
        return False


def oldest_version(workers: Sequence[WorkerFacts], pool: Stage, package: str) -> str | None:
    oldest = None
    for worker in workers:
        version = worker.versions.get(package) if worker.pool is pool else None
        if version and (oldest is None or is_older(version, oldest)):
            oldest = version
    return oldest


def _resolve_backend(spec: Spec, source: Anatomy) -> Backend:
    if spec.backend != "auto":
        return spec.backend
    family = source.family
    return min(family.backends, key=lambda backend: len(list(backend_obstacles(spec, family, backend))))


def _resolve_save_format(spec: Spec, source: Anatomy, target_vllm: str | None) -> SaveFormat:
    if spec.save_format != "auto":
        return spec.save_format
    family = source.family
    if family.wrapper is None or target_vllm is None or (source.composite and not spec.modules.text_only):
        return "native"
    loads_native = not is_older(target_vllm, family.wrapper.text_only_since_vllm)
    return "native" if loads_native or is_older(target_vllm, family.min_vllm) else "full_wrapper"
