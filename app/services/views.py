"""Resources as the API, the dashboard and webhooks show them."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, GetPydanticSchema

from app.core.errors import Problem
from app.core.hardware import Stage, WorkerFacts
from app.core.manifest import ManifestEntry
from app.core.plan.types import AcceptedPlan
from app.core.reports import Reports, StoredReports
from app.core.spec import Spec
from app.core.states import JobStatus, RunStatus, Verdict
from app.db import models
from app.services.artifacts import manifest_of
from app.services.scheduling import QueueView
from app.services.transitions import stages_of
from app.services.view_base import View
from app.services.workers import LiveWorker

# Steps wrote these as `Reports`, which the schema shows. They are passed on unread, so that no report can hide its job.
_ReportsAsStored = Annotated[
    StoredReports,
    GetPydanticSchema(get_pydantic_json_schema=lambda _, schema: schema(Reports.__pydantic_core_schema__)),
]


class Progress(View):
    message: str
    done: int | None = None
    total: int | None = None
    seconds_left: float | None = None


class JobStep(View):
    name: str
    status: Literal["pending", "running", "succeeded", "failed", "cancelled", "skipped"]
    seconds: float | None = None
    """How long it took, once it has ended."""


class JobStage(View):
    name: Stage
    status: Literal["pending", "queued", "running", "succeeded", "failed", "cancelled", "reused", "skipped"]
    attempts: int = 0
    """How many times a worker has taken it."""
    worker: str | None = None
    gpus: list[str] = Field(default_factory=list)
    """The UUIDs of the GPUs that it was given."""
    step: str | None = None
    """The step that is running, or that failed."""
    progress: Progress | None = None
    steps: list[JobStep] = Field(default_factory=list)
    started_at: datetime | None = None
    finished_at: datetime | None = None


class Artifact(View):
    id: str
    job_id: str
    status: Verdict
    size: int
    """Bytes, over all files."""
    built_by: str
    """The job that made the checkpoint: another than `job_id` when it was reused."""
    files: list[ManifestEntry]
    created_at: datetime


class Job(View):
    id: str
    status: JobStatus
    verdict: Verdict
    """`verified` only when the quality gate ran and passed."""
    waiting: Problem | None
    """Why the next stage has not started."""
    cancel_requested: bool
    spec: Spec
    plan: AcceptedPlan
    stages: list[JobStage]
    artifact: Artifact | None
    reports: _ReportsAsStored
    serve_command: str | None
    error: Problem | None
    retry_of: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class Event(Progress):
    id: int
    type: str
    """`progress`, `warning`, `job.STATUS`, `stage.STATUS` or `artifact.deleted`."""
    stage: Stage | None
    step: str | None
    created_at: datetime


class Dataset(View):
    id: str
    """Use it as `calibration.dataset`."""
    name: str
    size: int
    sha256: str
    format: str
    kind: str
    """`text`, `chat` or `mixed`."""
    column: str | None
    rows: int
    characters: int
    estimated_tokens: int
    notes: list[str]
    """What had to be assumed to read the file."""
    created_at: datetime


class Worker(WorkerFacts, View):
    id: str
    name: str
    status: Literal["idle", "busy"]
    job_id: str | None
    started_at: datetime


def job_view(job: models.Job, queue: QueueView) -> Job:
    spec, plan = Spec.model_validate(job.spec), AcceptedPlan.model_validate(job.plan)
    queued = next((run for run in job.runs if run.status is RunStatus.QUEUED), None)
    return Job(
        id=job.id,
        status=job.status,
        verdict=job.verdict,
        waiting=queue.why_waiting(queued, spec, plan) if queued else None,
        cancel_requested=job.cancel_requested,
        spec=spec,
        plan=plan,
        stages=[_stage_view(job, stage, wanted=stage in stages_of(spec)) for stage in Stage],
        artifact=artifact_view(job.artifact) if job.artifact else None,
        reports=job.reports,
        serve_command=job.serve_command,
        error=Problem(**job.error) if job.error else None,
        retry_of=job.retry_of,
        created_at=job.created_at,
        started_at=job.started_at,
        finished_at=job.finished_at,
    )


def artifact_view(artifact: models.Artifact) -> Artifact:
    files = manifest_of(artifact)
    return Artifact(
        id=artifact.id,
        job_id=artifact.job_id,
        status=artifact.job.verdict,
        size=sum(entry.size for entry in files),
        built_by=artifact.checkpoint.built_by,
        files=files,
        created_at=artifact.created_at,
    )


def worker_view(worker: LiveWorker) -> Worker:
    return Worker(
        id=worker.id,
        name=worker.name,
        status="busy" if worker.job_id else "idle",
        job_id=worker.job_id,
        started_at=worker.started_at,
        **worker.facts.model_dump(),
    )


def _stage_view(job: models.Job, stage: Stage, *, wanted: bool) -> JobStage:
    runs = [run for run in job.runs if run.stage is stage]
    if not runs:
        return JobStage(name=stage, status="pending" if wanted and not job.status.is_final else "skipped")
    run = runs[-1]
    steps = run.steps
    if run.status is not RunStatus.RUNNING:
        cut_short = {"running": "cancelled" if run.status is RunStatus.CANCELLED else "failed", "pending": "skipped"}
        steps = [{**step, "status": cut_short.get(step["status"], step["status"])} for step in steps]
    return JobStage.model_validate(
        {
            "name": stage,
            "status": run.status.value,
            "attempts": sum(other.started_at is not None for other in runs),
            "worker": run.worker_name,
            "gpus": run.gpus,
            "step": next((step["name"] for step in steps if step["status"] in ("running", "failed")), None),
            "progress": run.progress,
            "steps": steps,
            "started_at": run.started_at,
            "finished_at": run.finished_at,
        }
    )
