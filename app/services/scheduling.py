"""Which stage a worker takes next, why the others wait, and whom to wake."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pydantic import ValidationError
from sqlalchemy import exists, select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from app.core.errors import Problem
from app.core.hardware import Stage, WorkerFacts
from app.core.plan.resources import gpus_needed, shortfall
from app.core.plan.types import AcceptedPlan
from app.core.spec import Spec
from app.core.states import RunStatus
from app.db.engine import database_now
from app.db.models import Job, StageRun, Worker
from app.services.context import Service
from app.services.workers import LiveWorker, live_workers

_QUEUE_ORDER = (StageRun.priority.desc(), StageRun.job_id)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    run_id: int
    job_id: str
    spec: Spec
    plan: AcceptedPlan

    @property
    def rank(self) -> tuple[int, str]:
        return -self.spec.priority, self.job_id


def gpus_wanted(spec: Spec, worker: WorkerFacts) -> int:
    """Of a worker that can hold the stage. With fewer GPUs than it could use, verifying tests a smaller layout."""
    return min(gpus_needed(spec, worker.pool), len(worker.gpus))


def next_for(session: Session, worker: LiveWorker, passed_over: Sequence[int] = ()) -> Candidate | None:
    """The first stage in the queue that this worker can hold."""
    now = database_now(session)
    due = StageRun.not_before.is_(None) | (StageRun.not_before <= now)
    queue = (
        select(StageRun.id, StageRun.job_id)
        .where(StageRun.status == RunStatus.QUEUED, StageRun.stage == worker.facts.pool, due)
        .where(StageRun.id.not_in(passed_over))
        .order_by(*_QUEUE_ORDER)
    )
    if worker.only_key_id:
        queue = queue.join(Job).where(Job.key_id == worker.only_key_id)
    else:  # `quantkiln run` has its own settings, such as its vLLM, so its job is left to its workers while they live.
        queue = queue.join(Job).where(~exists().where(Worker.only_key_id == Job.key_id, Worker.expires_at > now))
    for run_id, job_id in session.execute(queue).all():
        spec, plan = session.execute(select(Job.spec, Job.plan).where(Job.id == job_id)).one()
        try:
            candidate = Candidate(run_id, job_id, Spec.model_validate(spec), AcceptedPlan.model_validate(plan))
        except ValidationError:  # During an upgrade. It waits for a newer worker, and must not block those behind it.
            log.debug("A newer version wrote %s", job_id, extra={"job_id": job_id})
            continue
        if shortfall(candidate.spec, candidate.plan, worker.facts) is None:
            return candidate
    return None


def must_give_way(session: Session, worker: LiveWorker, candidate: Candidate) -> bool:
    """Whether an idle worker on the same GPUs has work that comes first.

    The worker that frees a GPU is the first to ask for it again, so without this one pool would starve the other.
    """
    if not worker.facts.gpus:
        return False
    rivals = (
        next_for(session, other)
        for other in live_workers(session)
        if other.job_id is None and other.facts.pool is not worker.facts.pool and other.shares_gpus_with(worker)
    )
    return any(rival.rank < candidate.rank for rival in rivals if rival)


def wake_workers(service: Service) -> None:
    """Ring every idle worker for which there is work. Call it after a commit. It never raises."""
    try:
        with service.db.read() as session:
            idle = [worker.id for worker in live_workers(session) if not worker.job_id and next_for(session, worker)]
    except SQLAlchemyError as error:
        log.warning("Could not look for idle workers: %s", error)
    else:
        service.broker.ring(idle)


class QueueView:
    """Says why stages wait. It reads the queue and the workers once, however many jobs it is asked about."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @cached_property
    def _workers(self) -> list[LiveWorker]:
        return live_workers(self._session)

    @cached_property
    def _queues(self) -> dict[Stage, list[int]]:
        queues: dict[Stage, list[int]] = {stage: [] for stage in Stage}
        queued = select(StageRun.stage, StageRun.id).where(StageRun.status == RunStatus.QUEUED).order_by(*_QUEUE_ORDER)
        for stage, run_id in self._session.execute(queued):
            queues[stage].append(run_id)
        return queues

    def why_waiting(self, run: StageRun, spec: Spec, plan: AcceptedPlan) -> Problem:
        stage = run.stage
        pool = [w for w in self._workers if w.facts.pool is stage and w.only_key_id in (None, run.job.key_id)]
        if not pool:
            hint = f"Start one with `quantkiln worker --pool {stage}`."
            return Problem(code="no_worker", message=f"No {stage} worker is running.", hint=hint)
        shortfalls = [(worker, shortfall(spec, plan, worker.facts)) for worker in pool]
        able = [worker for worker, reason in shortfalls if reason is None]
        if not able:
            reasons = " ".join(f"{worker.name}: {str(reason).rstrip('.')}." for worker, reason in shortfalls[:3])
            message = f"No {stage} worker can hold this job. {reasons}"
            return Problem(code="no_worker_fits", message=message, hint="Start a larger worker, or cancel the job.")
        if run.not_before and run.not_before > database_now(self._session):
            message = f"The last attempt met a passing fault. The next starts at {run.not_before:%H:%M:%S} UTC."
            return Problem(code="backing_off", message=message, hint="The job's events name the fault.")
        idle = [worker for worker in able if worker.job_id is None]
        if not idle:
            ahead = self._queues[stage].index(run.id)
            message = f"Every {stage} worker that can hold this job is busy. Jobs ahead of it: {ahead}."
            return Problem(code="workers_busy", message=message, hint="Add a worker, or use a higher `priority`.")
        busy = frozenset[str]().union(*(worker.busy_gpus for worker in self._workers))
        if all(sum(gpu.uuid not in busy for gpu in w.facts.gpus) < gpus_wanted(spec, w.facts) for w in idle):
            message = f"Other stages hold the GPUs, and this one takes {gpus_wanted(spec, idle[0].facts)}."
            return Problem(code="gpus_busy", message=message, hint="It starts when enough of them are free.")
        hint = "If this lasts, check the broker: GET /readyz."
        return Problem(code="starting", message=f"A {stage} worker is being woken.", hint=hint)
