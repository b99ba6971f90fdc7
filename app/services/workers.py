"""The register of workers. A worker that stops renewing its entry counts as gone."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from app.core.hardware import WorkerFacts
from app.core.states import RunStatus
from app.db.engine import database_now
from app.db.models import StageRun, Worker


@dataclass(frozen=True)
class LiveWorker:
    id: str
    name: str
    facts: WorkerFacts
    started_at: datetime
    only_key_id: str | None = None
    job_id: str | None = None
    busy_gpus: frozenset[str] = frozenset()

    def shares_gpus_with(self, other: "LiveWorker") -> bool:
        return bool({gpu.uuid for gpu in self.facts.gpus} & {gpu.uuid for gpu in other.facts.gpus})


def register_worker(session: Session, worker: LiveWorker, seconds: float) -> None:
    row = Worker(
        id=worker.id,
        name=worker.name,
        pool=worker.facts.pool,
        facts=worker.facts.model_dump(mode="json"),
        only_key_id=worker.only_key_id,
        started_at=worker.started_at,
        expires_at=database_now(session) + timedelta(seconds=seconds),
    )
    session.merge(row)


def live_workers(session: Session) -> list[LiveWorker]:
    running = select(StageRun.worker_id, StageRun.job_id, StageRun.gpus).where(StageRun.status == RunStatus.RUNNING)
    work = {worker_id: (job_id, frozenset(gpus)) for worker_id, job_id, gpus in session.execute(running)}
    return [
        LiveWorker(
            row.id,
            row.name,
            WorkerFacts.model_validate(row.facts),
            row.started_at,
            row.only_key_id,
            *work.get(row.id, (None, frozenset())),
        )
        for row in session.scalars(select(Worker).where(Worker.expires_at > database_now(session)).order_by(Worker.id))
    ]


def forget_gone_workers(session: Session, gone_for: timedelta) -> list[str]:
    gone = delete(Worker).where(Worker.expires_at < database_now(session) - gone_for)
    return list(session.scalars(gone.returning(Worker.id)))
