"""The tables. A job's row is the lock for all that belongs to the job: take it first."""

from datetime import datetime

from sqlalchemy import ForeignKey, Index, text
from sqlalchemy.orm import Mapped, mapped_column, relationship

from app.core.hardware import Stage
from app.core.states import JobStatus, Role, RunStatus, Verdict
from app.db.base import Base, Json, Serial, utcnow


class ApiKey(Base):
    __tablename__ = "api_keys"

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    role: Mapped[Role]
    digest: Mapped[str] = mapped_column(unique=True)
    last_four: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=utcnow)
    revoked_at: Mapped[datetime | None]


class Job(Base):
    __tablename__ = "jobs"
    __table_args__ = (Index(None, "status", "id"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    status: Mapped[JobStatus]
    verdict: Mapped[Verdict] = mapped_column(default=Verdict.PENDING)
    cancel_requested: Mapped[bool] = mapped_column(default=False)
    search_text: Mapped[str]
    build_key: Mapped[str]  # Equal for jobs that would make the same checkpoint.
    dataset_digest: Mapped[str | None]
    idempotency_key: Mapped[str | None] = mapped_column(unique=True)
    key_id: Mapped[str | None] = mapped_column(ForeignKey("api_keys.id"))
    retry_of: Mapped[str | None]
    created_at: Mapped[datetime] = mapped_column(default=utcnow)
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]
    error: Mapped[Json | None]
    serve_command: Mapped[str | None]
    # The large columns are read on demand, since every heartbeat reads this row.
    spec: Mapped[Json] = mapped_column(deferred_group="documents")
    plan: Mapped[Json] = mapped_column(deferred_group="documents")
    card: Mapped[str | None] = mapped_column(deferred=True)
    reports: Mapped[Json] = mapped_column(default=dict, deferred=True)

    runs: Mapped[list["StageRun"]] = relationship(back_populates="job", order_by="StageRun.id", passive_deletes="all")
    artifact: Mapped["Artifact | None"] = relationship(back_populates="job", cascade="all, delete-orphan")


def _where(condition: str) -> Json:
    return {"sqlite_where": text(condition), "postgresql_where": text(condition)}


class StageRun(Base):
    """One attempt at one stage. Queued rows are the queue, and a running row's id fences its worker's writes."""

    __tablename__ = "stage_runs"
    __table_args__ = (
        Index(None, "status", "stage"),
        Index("uq_stage_runs_open", "job_id", unique=True, **_where("status IN ('queued', 'running')")),
        Index("uq_stage_runs_done", "job_id", "stage", unique=True, **_where("status IN ('succeeded', 'reused')")),
        {"sqlite_autoincrement": True},
    )

    id: Mapped[Serial]
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), index=True)
    stage: Mapped[Stage]
    status: Mapped[RunStatus]
    priority: Mapped[int]
    not_before: Mapped[datetime | None]
    worker_id: Mapped[str | None]
    worker_name: Mapped[str | None]
    gpus: Mapped[list[str]] = mapped_column(default=list)
    lease_expires_at: Mapped[datetime | None]
    checkpoint_id: Mapped[str | None]  # A quantize attempt uploads to this folder.
    steps: Mapped[list[Json]] = mapped_column(default=list)
    progress: Mapped[Json | None]
    log_length: Mapped[int] = mapped_column(default=0)
    error: Mapped[Json | None]
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]

    job: Mapped[Job] = relationship(back_populates="runs")


class Event(Base):
    __tablename__ = "events"
    __table_args__ = (Index(None, "job_id", "id"), {"sqlite_autoincrement": True})

    id: Mapped[Serial]
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"))
    type: Mapped[str]
    message: Mapped[str]
    stage: Mapped[Stage | None]
    step: Mapped[str | None]
    done: Mapped[int | None]
    total: Mapped[int | None]
    seconds_left: Mapped[float | None]
    created_at: Mapped[datetime] = mapped_column(default=utcnow)


class LogChunk(Base):
    __tablename__ = "log_chunks"
    __table_args__ = (Index(None, "run_id", "position"), {"sqlite_autoincrement": True})

    id: Mapped[Serial]
    run_id: Mapped[int] = mapped_column(ForeignKey("stage_runs.id", ondelete="CASCADE"))
    position: Mapped[int]  # Characters that the attempt logged before this chunk.
    text: Mapped[str]


class Checkpoint(Base):
    """Stored files. They are kept for as long as any artifact names them."""

    __tablename__ = "checkpoints"

    id: Mapped[str] = mapped_column(primary_key=True)
    build_key: Mapped[str] = mapped_column(index=True)
    built_by: Mapped[str]
    versions: Mapped[Json]
    reusable: Mapped[bool]
    size: Mapped[int]
    created_at: Mapped[datetime] = mapped_column(default=utcnow)
    files: Mapped[list[Json]]
    evidence: Mapped[list[Json]]
    reports: Mapped[Json] = mapped_column(deferred=True)


class Artifact(Base):
    """One job's checkpoint, with that job's card."""

    __tablename__ = "artifacts"

    id: Mapped[str] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), unique=True)
    checkpoint_id: Mapped[str] = mapped_column(ForeignKey("checkpoints.id"), index=True)
    card_file: Mapped[Json | None]  # The card's line in the manifest.
    created_at: Mapped[datetime] = mapped_column(default=utcnow)

    job: Mapped[Job] = relationship(back_populates="artifact")
    checkpoint: Mapped[Checkpoint] = relationship()


class Dataset(Base):
    __tablename__ = "datasets"

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    size: Mapped[int]
    sha256: Mapped[str]
    format: Mapped[str]
    kind: Mapped[str]
    column: Mapped[str | None]
    rows: Mapped[int]
    characters: Mapped[int]
    estimated_tokens: Mapped[int]
    notes: Mapped[list[str]]
    created_at: Mapped[datetime] = mapped_column(default=utcnow)


class Worker(Base):
    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    pool: Mapped[Stage]
    facts: Mapped[Json]
    only_key_id: Mapped[str | None]  # Set on the workers of `quantkiln run`, which take no one else's jobs.
    started_at: Mapped[datetime] = mapped_column(default=utcnow)
    expires_at: Mapped[datetime]


class Garbage(Base):
    """A folder of the store that is to be deleted. Recording it first means that no crash can leak it."""

    __tablename__ = "garbage"

    id: Mapped[Serial]
    prefix: Mapped[str]
    due_at: Mapped[datetime] = mapped_column(default=utcnow)
