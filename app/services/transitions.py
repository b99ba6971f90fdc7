"""How a job moves. Every change of a job's status passes through `set_status`, with the job's row locked."""

import hashlib
import logging
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.core.card import render_card
from app.core.errors import Problem
from app.core.hardware import Stage
from app.core.manifest import CARD_FILE, ManifestEntry
from app.core.plan.types import AcceptedPlan
from app.core.serving import build_serve_command
from app.core.spec import Spec
from app.core.states import NEXT_STATUSES, JobStatus, RunStatus, Verdict
from app.db.base import new_id, utcnow
from app.db.models import Artifact, Checkpoint, Job, StageRun
from app.services.errors import NotFoundError
from app.services.events import add_event
from app.services.webhooks.outbox import announce_status

log = logging.getLogger(__name__)


def set_status(session: Session, job: Job, status: JobStatus, message: str) -> None:
    """The job's other fields are already up to date, so whatever is written here sees it as its readers will."""
    if job.status is not None and status not in NEXT_STATUSES.get(job.status, ()):
        raise RuntimeError(f"{job.id} cannot go from {job.status} to {status}.")
    job.status = status
    if status is JobStatus.RUNNING:
        job.started_at = job.started_at or utcnow()
    elif status.is_final:
        job.finished_at = utcnow()
    session.add(job)
    session.flush()
    add_event(session, job, f"job.{status}", message)
    announce_status(session, job)
    log.info("%s is %s", job.id, status, extra={"job_id": job.id})


def lock_job(session: Session, job_id: str) -> Job:
    job = session.scalar(select(Job).where(Job.id == job_id).with_for_update(key_share=True))
    if job is None:
        raise NotFoundError("job", job_id)
    return job


def stages_of(spec: Spec) -> list[Stage]:
    return [Stage.QUANTIZE, Stage.VERIFY] if spec.needs_verify_stage else [Stage.QUANTIZE]


def queue_stage(job: Job, stage: Stage, not_before: datetime | None = None) -> StageRun:
    run = StageRun(stage=stage, status=RunStatus.QUEUED, priority=job.spec["priority"], not_before=not_before)
    job.runs.append(run)
    return run


def close_run(session: Session, run: StageRun, status: RunStatus, message: str, error: Problem | None = None) -> None:
    run.status = status
    run.finished_at = utcnow()
    run.lease_expires_at = run.progress = None
    run.error = error.model_dump() if error else None
    add_event(session, run.job, f"stage.{status}", message, stage=run.stage)
    session.flush()  # A job has one open attempt at most, so this must reach the database before the next does.


def give_checkpoint(job: Job, checkpoint: Checkpoint) -> None:
    job.artifact = Artifact(id=new_id("art"), checkpoint=checkpoint)
    job.reports = checkpoint.reports


def advance(session: Session, run: StageRun) -> None:
    """Go on from a stage that is done."""
    spec = Spec.model_validate(run.job.spec)
    if run.stage is Stage.QUANTIZE and Stage.VERIFY in stages_of(spec):
        queue_stage(run.job, Stage.VERIFY)
    else:
        end_job(session, run.job, JobStatus.SUCCEEDED)


def end_job(session: Session, job: Job, status: JobStatus, error: Problem | None = None) -> None:
    spec = Spec.model_validate(job.spec)
    job.error = error.model_dump() if error else None
    if status is JobStatus.FAILED:
        job.verdict = Verdict.FAILED
    else:
        job.verdict = Verdict.VERIFIED if status is JobStatus.SUCCEEDED and spec.verify else Verdict.NOT_VERIFIED
    if job.artifact:
        _describe(session, job, job.artifact, spec, error)
    set_status(session, job, status, error.message if error else f"{status.capitalize()}, {job.verdict}.")


def _describe(session: Session, job: Job, artifact: Artifact, spec: Spec, error: Problem | None) -> None:
    plan = AcceptedPlan.model_validate(job.plan)
    try:
        model = spec.publish.repo if spec.publish and "publication" in job.reports else "."
        job.serve_command = build_serve_command(spec, plan, model).render()
        job.card = render_card(spec, plan, job.reports, error)
    except Exception as exception:  # A fault in prose must not keep a job from ending.
        log.exception("Could not write the card of %s", job.id, extra={"job_id": job.id})
        add_event(session, job, "warning", f"The model card could not be written: {exception!r:.300}")
        return
    card = job.card.encode()
    entry = ManifestEntry(path=CARD_FILE, size=len(card), sha256=hashlib.sha256(card).hexdigest())
    artifact.card_file = entry.model_dump()
