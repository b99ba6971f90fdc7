"""A job's reports in their types, and how far they let the checkpoint be trusted."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from app.core.proof.benchmark import BenchmarkRow
from app.core.proof.kernels import is_in_full
from app.core.proof.verification import Verification
from app.core.reports import Reports
from app.core.states import JobStatus
from app.services.views import Job, JobStage


@dataclass(frozen=True)
class Standing:
    """A job's state as a badge and as a sentence. Only a gate passed in vLLM, with the true kernels, is `good`."""

    tone: Literal["good", "caution", "bad", "active", "waiting", "neutral"]
    label: str
    headline: str
    detail: str = ""


class Results:
    def __init__(self, job: Job) -> None:
        self.job = job
        reports = Reports.model_validate(job.reports)
        self.quantization = reports.quantization
        self.calibration, self.audit, self.verification = reports.calibration, reports.audit, reports.verification
        self.benchmark, self.evaluation, self.publication = reports.benchmark, reports.evaluation, reports.publication

    @property
    def size(self) -> int | None:
        """The bytes of the checkpoint's weight files."""
        files = self.job.artifact.files if self.job.artifact else []
        return sum(file.size for file in files if file.path.endswith(".safetensors")) or None

    @property
    def peak(self) -> BenchmarkRow | None:
        rows = [row for row in self.benchmark.rows if row.subject == "quantized"] if self.benchmark else []
        return max(rows, key=lambda row: row.tokens_per_second, default=None)

    @property
    def running_stage(self) -> JobStage | None:
        return next((stage for stage in self.job.stages if stage.status == "running"), None)

    @cached_property
    def standing(self) -> Standing:
        job = self.job
        if job.status is JobStatus.SUCCEEDED:
            return _trust(self.verification)
        if job.status is JobStatus.CANCELLED:
            kept = "Its checkpoint is not verified. Retry checks it without quantizing again."
            return Standing("neutral", "Cancelled", "Cancelled", kept if job.artifact else "Retry starts it again.")
        if job.error:
            return Standing("bad", "Failed", job.error.message, job.error.hint)
        if job.status is JobStatus.FAILED:
            return Standing("bad", "Failed", "Failed", "See the log.")
        if job.cancel_requested:
            return Standing("waiting", "Cancelling", "Cancelling", "It ends once its processes have stopped.")
        if job.waiting:
            return Standing("waiting", "Queued", job.waiting.message, job.waiting.hint)
        stage = self.running_stage
        where = f"The {stage.name} stage is running on {stage.worker}" if stage else "Running"
        return Standing("active", "Running", where, "Nothing is verified until the job ends.")


def _trust(report: Verification | None) -> Standing:
    if report is None:
        detail = "The spec has `verify: null`, so this checkpoint has not been compared with the original."
        return Standing("caution", "Not verified", "Built, but not verified", detail)
    where = f"{report.engine_version} on {report.gpu or 'a CPU'}"
    unproved = [probe.name.replace("_", " ") for probe in report.probes if probe.status != "passed"]
    gaps = f" Probes that proved nothing: {', '.join(unproved)}." if unproved else ""
    if report.engine != "vllm":
        detail = f"It passed the gate with `engine: transformers`, {where}. No vLLM has loaded it.{gaps}"
        return Standing("caution", "Transformers only", "Verified in transformers, not in vLLM", detail)
    if not is_in_full(report.verified):
        detail = f"It passed the gate, but not with the kernels that it was made for.{gaps}"
        return Standing(
            "caution", f"Verified, {report.verified}", f"Verified in vLLM {where}: {report.verified}", detail
        )
    detail = f"It loaded, ran as {report.verified} and stayed within every limit on {report.tokens:,} held-out tokens."
    return Standing("good", "Verified", f"Verified in vLLM {where}", detail + gaps)
