"""Claim, work, commit. Every write names its attempt, and is refused unless that attempt is still running."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.core.errors import Problem
from app.core.hardware import Gpu, Stage
from app.core.hub_errors import HUB_UNAVAILABLE
from app.core.manifest import ManifestEntry
from app.core.plan.types import AcceptedPlan
from app.core.protocol import StepEvent
from app.core.reports import StoredReports
from app.core.spec import Spec
from app.core.states import JobStatus, RunStatus
from app.db.base import Json, new_id, utcnow
from app.db.engine import database_now
from app.db.models import Checkpoint, Dataset, Job, StageRun
from app.services.events import add_event, append_log
from app.services.garbage import CHECKPOINTS, discard
from app.services.reuse import find_identical, reuse_checkpoint
from app.services.scheduling import Candidate, must_give_way, next_for
from app.services.transitions import advance, close_run, end_job, give_checkpoint, lock_job, queue_stage, set_status
from app.services.workers import LiveWorker
from app.settings import Settings

# Faults of an outside system, which may well be over by the next attempt.
PASSING_FAULTS = {HUB_UNAVAILABLE, "storage_unavailable"}
_DAMAGED_CHECKPOINT = {"checkpoint_corrupted", "stored_file_missing"}


class LeaseLostError(Exception):
    """The attempt has been ended by someone else. Its worker must drop it."""


@dataclass(frozen=True)
class StoredFiles:
    files: list[ManifestEntry]
    evidence: list[ManifestEntry]


@dataclass(frozen=True)
class Lease:
    run_id: int
    job_id: str
    stage: Stage
    spec: Spec
    plan: AcceptedPlan
    reports: StoredReports
    gpus: list[Gpu]
    build_key: str
    dataset_digest: str | None
    upload_name: str | None  # The file name of an uploaded data set.
    checkpoint_id: str  # The quantize stage writes it, and the verify stage reads it.
    stored: StoredFiles | None


@dataclass(frozen=True)
class Update:
    """What a worker has seen since its last heartbeat."""

    steps: list[Json]
    events: Sequence[tuple[str, StepEvent]] = ()
    log: str = ""


@dataclass(frozen=True)
class Outcome:
    reports: StoredReports
    error: Problem | None = None
    stored: StoredFiles | None = None
    interrupted: bool = False


def claim(
    session: Session, worker: LiveWorker, reserve: Callable[[Candidate], list[Gpu] | None], seconds: float
) -> Lease | None:
    """Take the next stage. `reserve` locks the GPUs that it needs, or returns None while they are in use."""
    passed_over: list[int] = []
    while candidate := next_for(session, worker, passed_over):
        passed_over.append(candidate.run_id)
        job = session.scalar(
            select(Job).where(Job.id == candidate.job_id).with_for_update(key_share=True, skip_locked=True)
        )
        run = job and session.get(StageRun, candidate.run_id)
        if job is None or run is None or run.status is not RunStatus.QUEUED:
            continue
        # An identical build may have finished while this one waited.
        may_reuse = run.stage is Stage.QUANTIZE and candidate.spec.reuse
        if may_reuse and (checkpoint := find_identical(session, job.build_key, [worker.facts.versions])):
            reuse_checkpoint(session, run, checkpoint)
            continue
        # Nothing further back is tried, or a job that needs several GPUs would never find them free.
        gpus = None if must_give_way(session, worker, candidate) else reserve(candidate)
        return None if gpus is None else _start(session, run, worker, candidate, gpus, seconds)
    return None


def heartbeat(session: Session, lease: Lease, update: Update, seconds: float) -> bool:
    """Renew the lease and record progress. Returns whether the job is to be cancelled."""
    run = _record(session, lease, update)
    run.lease_expires_at = database_now(session) + timedelta(seconds=seconds)
    return run.job.cancel_requested


def finish(
    session: Session, settings: Settings, worker: LiveWorker, lease: Lease, update: Update, outcome: Outcome
) -> None:
    """End the attempt. Its checkpoint becomes visible in this transaction or never."""
    run = _record(session, lease, update)
    job, error = run.job, outcome.error
    # A cancellation that was accepted always wins, even over work that has just finished.
    if job.cancel_requested or outcome.interrupted:
        if publication := outcome.reports.get("publication"):  # It cannot be undone, so it must be told.
            job.reports = job.reports | {"publication": publication}
            add_event(session, job, "warning", f"The checkpoint had already been published at {publication['url']}.")
        _drop(session, run, RunStatus.RELEASED, f"{worker.name} is stopping, and handed the stage back.")
        return
    if error and error.code in PASSING_FAULTS and _losses(run) + 1 < settings.max_attempts:
        pause = timedelta(seconds=settings.retry_seconds * 4 ** _losses(run))
        _drop(session, run, RunStatus.LOST, error.message, error, not_before=database_now(session) + pause)
        return
    if outcome.stored:
        give_checkpoint(job, _checkpoint(job, worker, lease, outcome, outcome.stored))
    else:
        _discard_upload(session, run)
    job.reports = outcome.reports
    if error is None:
        close_run(session, run, RunStatus.SUCCEEDED, f"The {run.stage} stage succeeded.")
        advance(session, run)
        return
    if error.code in _DAMAGED_CHECKPOINT and job.artifact:
        job.artifact.checkpoint.reusable = False
    close_run(session, run, RunStatus.FAILED, error.message, error)
    end_job(session, job, JobStatus.FAILED, error)


def expired_runs(session: Session) -> list[int]:
    expired = StageRun.status == RunStatus.RUNNING, StageRun.lease_expires_at < database_now(session)
    return list(session.scalars(select(StageRun.id).where(*expired)))


def reap(session: Session, settings: Settings, run_id: int) -> None:
    """Take a stage away from a worker whose lease has run out."""
    owner = select(Job).join(StageRun).where(StageRun.id == run_id)
    if not session.scalar(owner.with_for_update(of=Job, key_share=True, skip_locked=True)):
        return
    run = session.get_one(StageRun, run_id)
    if run.lease_expires_at is None or run.lease_expires_at >= database_now(session):
        return
    # A worker that was only frozen may wake and upload the rest.
    _discard_upload(session, run, delay=timedelta(days=1))
    losses = _losses(run) + 1
    error = Problem(
        code="worker_lost",
        message=f"{run.worker_name} stopped answering in attempt {losses} of {settings.max_attempts}.",
        hint="If every attempt ends so, the job may exhaust the machine. See the log, and the worker's kernel log.",
    )
    if run.job.cancel_requested or losses < settings.max_attempts:
        _drop(session, run, RunStatus.LOST, error.message, error)
    else:
        _discard_upload(session, run)
        close_run(session, run, RunStatus.FAILED, error.message, error)
        end_job(session, run.job, JobStatus.FAILED, error)


def _start(
    session: Session, run: StageRun, worker: LiveWorker, candidate: Candidate, gpus: list[Gpu], seconds: float
) -> Lease:
    job = run.job
    run.status = RunStatus.RUNNING
    run.worker_id, run.worker_name, run.gpus = worker.id, worker.name, [gpu.uuid for gpu in gpus]
    run.started_at = utcnow()
    run.lease_expires_at = database_now(session) + timedelta(seconds=seconds)
    if job.status is JobStatus.QUEUED:
        set_status(session, job, JobStatus.RUNNING, "Running.")
    add_event(session, job, "stage.started", f"{worker.name} took the {run.stage} stage.", stage=run.stage)
    if job.artifact:
        checkpoint_id, checkpoint = job.artifact.checkpoint_id, job.artifact.checkpoint
        stored = StoredFiles(*([ManifestEntry(**e) for e in part] for part in (checkpoint.files, checkpoint.evidence)))
    else:
        checkpoint_id, stored = new_id("ckpt"), None
        run.checkpoint_id = checkpoint_id
    return Lease(
        run_id=run.id,
        job_id=job.id,
        stage=run.stage,
        spec=candidate.spec,
        plan=candidate.plan,
        reports=job.reports,
        gpus=gpus,
        build_key=job.build_key,
        dataset_digest=job.dataset_digest,
        upload_name=session.scalar(select(Dataset.name).where(Dataset.id == candidate.spec.calibration.dataset)),
        checkpoint_id=checkpoint_id,
        stored=stored,
    )


def _record(session: Session, lease: Lease, update: Update) -> StageRun:
    job = lock_job(session, lease.job_id)
    run = session.get_one(StageRun, lease.run_id)
    if run.status is not RunStatus.RUNNING:
        raise LeaseLostError
    run.steps = update.steps
    for step, event in update.events:
        counts = event.model_dump(exclude={"type", "message"})
        add_event(session, job, event.type, event.message, stage=run.stage, step=step, **counts)
        if event.type == "progress":
            run.progress = {"message": event.message, **counts}
    if update.log:
        append_log(session, run, update.log)
    return run


def _drop(
    session: Session,
    run: StageRun,
    status: RunStatus,
    message: str,
    error: Problem | None = None,
    not_before: datetime | None = None,
) -> None:
    """End an attempt that came to no result, and queue the next unless the job is being cancelled."""
    _discard_upload(session, run)
    if run.job.cancel_requested:
        close_run(session, run, RunStatus.CANCELLED, f"The {run.stage} stage was cancelled.")
        end_job(session, run.job, JobStatus.CANCELLED)
    else:
        close_run(session, run, status, message, error)
        queue_stage(run.job, run.stage, not_before)
        set_status(session, run.job, JobStatus.QUEUED, "Queued again.")


def _discard_upload(session: Session, run: StageRun, delay: timedelta = timedelta()) -> None:
    if run.checkpoint_id:
        discard(session, f"{CHECKPOINTS}/{run.checkpoint_id}", delay)


def _losses(run: StageRun) -> int:
    return sum(other.stage is run.stage and other.status is RunStatus.LOST for other in run.job.runs)


def _checkpoint(job: Job, worker: LiveWorker, lease: Lease, outcome: Outcome, stored: StoredFiles) -> Checkpoint:
    return Checkpoint(
        id=lease.checkpoint_id,
        build_key=job.build_key,
        built_by=job.id,
        versions=worker.facts.versions,
        reusable=outcome.error is None,
        size=sum(entry.size for entry in stored.files),
        files=[entry.model_dump() for entry in stored.files],
        evidence=[entry.model_dump() for entry in stored.evidence],
        reports=outcome.reports,
    )
