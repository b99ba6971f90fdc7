"""A job's reports. Steps write them in these types, the database keeps them as JSON, and the API shows them."""

from typing import Annotated, Any, TypeVar

from pydantic import Field

from app.core.audit.report import AuditReport
from app.core.backends import Backend
from app.core.datasets.report import CalibrationReport
from app.core.fields import Record
from app.core.proof.benchmark import BenchmarkReport
from app.core.proof.evaluation import EvaluationReport
from app.core.proof.verification import Verification

StoredReports = dict[str, dict[str, Any]]
"""`Reports` as JSON. The service passes them on in this form, without reading them."""

_Value = TypeVar("_Value")
_LeftOutIfNull = Annotated[_Value | None, Field(exclude_if=lambda value: value is None)]


class QuantizationReport(Record):
    backend: Backend
    device: str
    batch_size: int | None
    """Calibration samples in each batch. Null when the build needs none."""
    peak_vram_bytes: int | None
    seconds: float
    versions: dict[str, str]
    rounded_to_nearest: list[str]
    """Modules that a library rounded though it was asked to solve them."""
    resumed_layers: _LeftOutIfNull[int] = None
    """Layers that an earlier attempt finished. Only the stream backend resumes."""
    activations_on_device: _LeftOutIfNull[bool] = None


class ExportReport(Record):
    bytes: int
    """The size of all the checkpoint's files together."""
    files: int
    tensors: int
    seconds: float


class Publication(Record):
    repo: str
    url: str
    commit: str
    private: bool
    files: int
    bytes: int


class Reports(Record):
    """What did not run is absent."""

    calibration: _LeftOutIfNull[CalibrationReport] = None
    quantization: _LeftOutIfNull[QuantizationReport] = None
    export: _LeftOutIfNull[ExportReport] = None
    audit: _LeftOutIfNull[AuditReport] = None
    verification: _LeftOutIfNull[Verification] = None
    benchmark: _LeftOutIfNull[BenchmarkReport] = None
    evaluation: _LeftOutIfNull[EvaluationReport] = None
    publication: _LeftOutIfNull[Publication] = None
