"""The tables of webhooks. Lock a trigger before its firings, and an endpoint before its deliveries."""

from datetime import datetime

from sqlalchemy import ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from app.core.webhooks import DeliveryStatus, FiringStatus, TriggerKind
from app.db.base import Base, Json, utcnow


class Trigger(Base):
    __tablename__ = "triggers"

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    kind: Mapped[TriggerKind]
    secret: Mapped[str]  # It is not hashed, as checking an HMAC takes the secret itself.
    ref: Mapped[str | None]
    revision_from_ref: Mapped[bool]
    spec: Mapped[Json]
    enabled: Mapped[bool]
    created_at: Mapped[datetime] = mapped_column(default=utcnow)


class Firing(Base):
    """One event that a trigger received. Pending rows are the queue of builds to submit."""

    __tablename__ = "firings"
    __table_args__ = (
        UniqueConstraint("trigger_id", "event_key"),
        Index(None, "trigger_id", "id"),
        Index(None, "status", "trigger_id", "id"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    trigger_id: Mapped[str] = mapped_column(ForeignKey("triggers.id", ondelete="CASCADE"))
    event_key: Mapped[str]  # Equal for an event and its redeliveries.
    delivery_id: Mapped[str | None]
    times_received: Mapped[int]
    event: Mapped[str]
    repository: Mapped[str | None]
    ref: Mapped[str | None]
    commit: Mapped[str | None]
    revision: Mapped[str | None]
    previous_revision: Mapped[str | None]
    spec: Mapped[Json | None]  # The trigger's, as it was when the event came.
    status: Mapped[FiringStatus]
    reason: Mapped[str | None]
    message: Mapped[str]
    problems: Mapped[list[Json]]
    job_id: Mapped[str | None]  # No foreign key: the record may outlive the job.
    inputs_digest: Mapped[str | None]  # Equal for firings whose jobs would do the same work.
    tries: Mapped[int]
    next_attempt_at: Mapped[datetime | None]  # A claim ends then too.
    created_at: Mapped[datetime] = mapped_column(default=utcnow)
    finished_at: Mapped[datetime | None]


class Endpoint(Base):
    __tablename__ = "webhook_endpoints"

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    url: Mapped[str]
    events: Mapped[list[str]]
    secret: Mapped[str]
    enabled: Mapped[bool]
    disabled_reason: Mapped[str | None]
    created_at: Mapped[datetime] = mapped_column(default=utcnow)


class Delivery(Base):
    """One event for one endpoint. Pending rows are the outbox."""

    __tablename__ = "deliveries"
    __table_args__ = (Index(None, "endpoint_id", "id"), Index(None, "status", "endpoint_id", "next_attempt_at"))

    id: Mapped[str] = mapped_column(primary_key=True)
    endpoint_id: Mapped[str] = mapped_column(ForeignKey("webhook_endpoints.id", ondelete="CASCADE"))
    event: Mapped[str]
    job_id: Mapped[str | None]
    payload: Mapped[Json]
    status: Mapped[DeliveryStatus]
    attempts: Mapped[list[Json]] = mapped_column(default=list)
    failures: Mapped[int] = mapped_column(default=0)  # Since it was last queued: its place in the back-off.
    claim: Mapped[int] = mapped_column(default=0)  # Fences the result of a sender that was overtaken.
    next_attempt_at: Mapped[datetime | None]  # A claim ends then too.
    created_at: Mapped[datetime] = mapped_column(default=utcnow)
    finished_at: Mapped[datetime | None]
