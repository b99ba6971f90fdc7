"""Submitting, reading, cancelling and retrying jobs."""

import json
from dataclasses import dataclass, replace

from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session, joinedload, selectinload, undefer, undefer_group

from app.core.hardware import Stage
from app.core.plan.types import AcceptedPlan
from app.core.spec import Spec
from app.core.states import JobStatus, RunStatus
from app.db.base import new_id
from app.db.models import Artifact, Checkpoint, Event, Job
from app.services import views
from app.services.admission import Build, accept_spec
from app.services.context import Service
from app.services.datasets import with_upload_column
from app.services.errors import ConflictError, NotFoundError
from app.services.events import add_event
from app.services.paging import Page, newest_first, page_of
from app.services.reuse import build_key, find_identical, hold_checkpoint, reuse_checkpoint
from app.services.scheduling import QueueView, wake_workers
from app.services.transitions import close_run, end_job, lock_job, queue_stage, set_status
from app.services.workers import live_workers

_WHOLE_JOBS = select(Job).options(
    undefer_group("documents"),
    undefer(Job.reports),
    selectinload(Job.runs),
    selectinload(Job.artifact).options(joinedload(Artifact.checkpoint)),
)


@dataclass(frozen=True)
class Submission:
    job_id: str
    replayed: bool = False


def submit_spec(
    service: Service, spec: Spec, *, key_id: str | None = None, idempotency_key: str | None = None
) -> Submission:
    """Plan the spec, queue it and wake a worker. Raises `InvalidSpecError` with every problem."""
    if earlier := _replay(service, spec, idempotency_key):
        return earlier
    build = accept_spec(service, spec)
    try:
        with service.db.write() as session:
            job = create_job(session, build, key_id=key_id, idempotency_key=idempotency_key)
    except IntegrityError:
        if earlier := _replay(service, spec, idempotency_key):  # Its twin committed while this one was planned.
            return earlier
        raise
    wake_workers(service)
    return Submission(job.id)


def create_job(
    session: Session,
    build: Build,
    *,
    key_id: str | None = None,
    idempotency_key: str | None = None,
    retry_of: str | None = None,
    checkpoint: Checkpoint | None = None,
) -> Job:
    """The transaction of `submit_spec`, for callers with more to write in it. Wake the workers after the commit."""
    spec, plan = build.spec, build.plan
    job_id = new_id("job")
    methods = [group.method.type for group in plan.assignment.groups]
    words = [job_id, spec.model, *methods, plan.backend, json.dumps(spec.metadata, ensure_ascii=False)]
    job = Job(
        id=job_id,
        spec=spec.model_dump(mode="json"),
        plan=plan.model_dump(mode="json"),
        search_text=" ".join(words).casefold()[:2000],
        build_key=build_key(spec, plan, build.dataset_digest),
        dataset_digest=build.dataset_digest,
        idempotency_key=idempotency_key,
        key_id=key_id,
        retry_of=retry_of,
    )
    run = queue_stage(job, Stage.QUANTIZE)
    set_status(session, job, JobStatus.QUEUED, f"Queued, as a retry of {retry_of}." if retry_of else "Queued.")
    if checkpoint is None and spec.reuse:
        versions = [worker.facts.versions for worker in live_workers(session) if worker.facts.pool is Stage.QUANTIZE]
        checkpoint = find_identical(session, job.build_key, versions)
    if checkpoint:
        reuse_checkpoint(session, run, checkpoint)
    return job


def retry_job(service: Service, job_id: str, *, key_id: str | None = None) -> str:
    """A new job for the same commit. It starts from the old one's checkpoint, if that passed its audit."""
    with service.db.write() as session:
        old = lock_job(session, job_id)
        if not old.status.is_final:
            raise ConflictError("job_not_finished", f"{job_id} is still {old.status}.", "Wait for it, or cancel it.")
        build = Build(Spec.model_validate(old.spec), AcceptedPlan.model_validate(old.plan), old.dataset_digest)
        checkpoint = hold_checkpoint(session, old.artifact.checkpoint_id) if old.artifact else None
        job = checkpoint and create_job(session, build, key_id=key_id, retry_of=job_id, checkpoint=checkpoint)
    if job is None:
        pinned = build.spec.model_copy(update={"revision": build.plan.source.commit or build.spec.revision})
        build = replace(accept_spec(service, pinned), spec=build.spec)
        with service.db.write() as session:
            job = create_job(session, build, key_id=key_id, retry_of=job_id)
    wake_workers(service)
    return job.id


def cancel_job(session: Session, job_id: str) -> None:
    """A waiting job ends here. A running one ends once its worker has stopped every process."""
    job = lock_job(session, job_id)
    if job.cancel_requested:
        return
    if job.status.is_final:
        raise ConflictError("job_finished", f"{job_id} has already {job.status}.", "There is nothing to cancel.")
    job.cancel_requested = True
    run = job.runs[-1]
    if run.status is RunStatus.QUEUED:
        close_run(session, run, RunStatus.CANCELLED, f"The {run.stage} stage was cancelled.")
        end_job(session, job, JobStatus.CANCELLED)
    else:
        add_event(session, job, "progress", "Cancelling.", stage=run.stage)


def find_job(session: Session, job_id: str) -> Job:
    job = session.get(Job, job_id)
    if job is None:
        raise NotFoundError("job", job_id)
    return job


def show_job(session: Session, job_id: str) -> views.Job:
    job = session.scalar(_WHOLE_JOBS.where(Job.id == job_id))
    if job is None:
        raise NotFoundError("job", job_id)
    return views.job_view(job, QueueView(session))


def list_jobs(
    session: Session, *, status: JobStatus | None = None, search: str = "", after: str | None = None, limit: int = 20
) -> Page[views.Job]:
    """Newest first. Each word of `search` must occur in the id, model, method, backend or metadata."""
    query = _WHOLE_JOBS.where(*(Job.search_text.contains(word, autoescape=True) for word in search.casefold().split()))
    if status:
        query = query.where(Job.status == status)
    queue = QueueView(session)
    return page_of(session, newest_first(query, Job.id, after), limit, lambda job: views.job_view(job, queue))


def list_events(session: Session, job_id: str, *, after: int = 0, limit: int = 100) -> Page[views.Event]:
    events = select(Event).where(Event.job_id == find_job(session, job_id).id, Event.id > after).order_by(Event.id)
    return page_of(session, events, limit, views.Event.model_validate)


def _replay(service: Service, spec: Spec, idempotency_key: str | None) -> Submission | None:
    if idempotency_key is None:
        return None
    with service.db.read() as session:
        job = session.scalar(select(Job).where(Job.idempotency_key == idempotency_key))
        if job is not None and Spec.model_validate(job.spec) not in (spec, with_upload_column(session, spec)):
            message = f"This Idempotency-Key made {job.id}, from another spec."
            raise ConflictError("idempotency_key_reused", message, "Use a new key for a new request.")
        return Submission(job.id, replayed=True) if job else None
