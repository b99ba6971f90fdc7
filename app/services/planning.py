"""Gather what the planner needs, and every problem met on the way. No database: `quantkiln plan` runs this too."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from app import hub
from app.core.datasets import inspect_dataset
from app.core.datasets.options import refuse_unused_fields
from app.core.errors import Problem, QuantkilnError
from app.core.hardware import WorkerFacts
from app.core.manifest import sha256_of
from app.core.paths import open_real, real_path
from app.core.plan.planner import make_plan
from app.core.plan.types import Plan
from app.core.spec import Spec
from app.core.spec.recipe import BUILTIN_DATASET, Calibration

DATASET_FIELD = "calibration.dataset"


@dataclass(frozen=True)
class CalibrationData:
    digest: str  # Changes whenever the data does.
    tokens: int | None = None
    kind: str = "text"


@dataclass(frozen=True)
class Surroundings:
    """The defaults are those of a user who plans on their own machine."""

    token: str | None = None
    roots: Sequence[Path] | None = None
    trusted_models: Sequence[str] = ("*",)
    workers: Sequence[WorkerFacts] = ()
    find_upload: Callable[[Calibration], CalibrationData] | None = None


@dataclass(frozen=True)
class Assessment:
    spec: Spec
    plan: Plan
    dataset_digest: str | None


def is_upload(dataset: str) -> bool:
    return dataset.startswith("ds_") and "/" not in dataset


def assess(spec: Spec, surroundings: Surroundings) -> Assessment:
    problems: list[Problem] = []
    source = wrapper = data = None
    token, roots = surroundings.token, surroundings.roots
    with _noting(problems):
        source = hub.locate_model(spec.model, spec.revision, token=token, roots=roots)
    if spec.wrapper_from:
        with _noting(problems):
            wrapper = hub.locate_model(spec.wrapper_from, None, token=token, roots=roots, field="wrapper_from")
    if spec.reads_dataset:
        with _noting(problems):
            data = _find_data(spec.calibration, surroundings)
    if spec.trust_remote_code:
        with _noting(problems):
            _require_trust(spec.model, "model", surroundings.trusted_models)
            if spec.wrapper_from:
                _require_trust(spec.wrapper_from, "wrapper_from", surroundings.trusted_models)

    plan = Plan()
    if source:
        with _noting(problems):
            tokens, has_chats = (data.tokens, data.kind != "text") if data else (None, False)
            plan = make_plan(spec, source, wrapper, surroundings.workers, tokens, has_chats)
    plan = plan.model_copy(update={"problems": [*problems, *plan.problems]})
    return Assessment(spec, plan, data.digest if data else None)


@contextmanager
def _noting(problems: list[Problem]) -> Iterator[None]:
    try:
        yield
    except QuantkilnError as error:
        problems.extend(error.problems)


def _require_trust(model: str, field: str, trusted: Sequence[str]) -> None:
    # `/trusted/../other` must not match `/trusted/*`.
    if ".." in Path(model).parts or not any(fnmatchcase(model, pattern) for pattern in trusted):
        message = f"`trust_remote_code` would run the code of {model}, which the operator has not allowed."
        hint = f"Remove `trust_remote_code`, or have the `{field}` added to QUANTKILN_TRUSTED_MODELS."
        raise QuantkilnError("remote_code_not_allowed", message, hint, "trust_remote_code")


def _find_data(calibration: Calibration, surroundings: Surroundings) -> CalibrationData:
    name = calibration.dataset
    refuse_unused_fields(calibration, is_file=is_upload(name) or Path(name).is_absolute())
    if name == BUILTIN_DATASET:
        return CalibrationData(name)
    if name.startswith("builtin:"):
        raise QuantkilnError("dataset_not_found", f"There is no {name}.", f"Use {BUILTIN_DATASET}.", DATASET_FIELD)
    if is_upload(name):
        if surroundings.find_upload is None:
            hint = "Set QUANTKILN_URL to the server that holds it, or name the file."
            raise QuantkilnError("dataset_not_found", f"{name} is an upload, kept by a server.", hint, DATASET_FIELD)
        return surroundings.find_upload(calibration)
    if Path(name).is_absolute():
        return _local_data(Path(name), calibration.column, surroundings.roots)
    return CalibrationData(f"{name}@{hub.check_dataset(calibration, surroundings.token)}")


def _local_data(path: Path, column: str | None, roots: Sequence[Path] | None) -> CalibrationData:
    real = real_path(path, roots, DATASET_FIELD)
    try:
        if real.is_file():
            return _read_data(real, path.name, column, real.stat().st_ctime_ns)
        reason = "it is not a file"
    except OSError as error:
        reason = str(error.strerror)
    hint = "Check the path, or upload the file with POST /v1/datasets."
    raise QuantkilnError("dataset_not_found", f"{path} cannot be read: {reason}.", hint, DATASET_FIELD)


@lru_cache(maxsize=32)  # A form asks for a plan on every edit.
def _read_data(real: Path, name: str, column: str | None, _version: int) -> CalibrationData:
    with open_real(real) as file:
        # The readers open it several times. This name stays with the open file, whatever is put in its place.
        path = Path(f"/proc/self/fd/{file.fileno()}") if sys.platform == "linux" else real
        facts = inspect_dataset(path, column, name)
        return CalibrationData(sha256_of(path), facts.estimated_tokens, facts.kind)
