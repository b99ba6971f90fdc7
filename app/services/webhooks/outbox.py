"""Recording a webhook in the transaction of the change that it tells of: both are committed, or neither."""

from collections.abc import Callable
from fnmatch import fnmatchcase

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.core.errors import Problem
from app.core.webhooks import DeliveryStatus, EventType
from app.db.base import new_id
from app.db.engine import database_now
from app.db.models import Job
from app.db.webhooks import Delivery, Endpoint
from app.services.webhooks.views import Firing, JobNews, Message


def announce_status(session: Session, job: Job) -> None:
    announce(session, EventType(f"job.{job.status}"), lambda: _news_of(job), job.id)


def announce(
    session: Session, event: EventType, describe: Callable[[], JobNews | Firing], job_id: str | None = None
) -> None:
    # The lock holds off a deletion, which would otherwise fail the caller's transaction on the foreign key.
    enabled = select(Endpoint.id, Endpoint.events).where(Endpoint.enabled).with_for_update(read=True, key_share=True)
    listeners = [row.id for row in session.execute(enabled) if any(fnmatchcase(event, e) for e in row.events)]
    if not listeners:
        return
    now = database_now(session)
    payload = Message(type=event, timestamp=now, data=describe()).model_dump(mode="json")
    session.add_all(
        Delivery(
            id=new_id("msg"),
            endpoint_id=endpoint_id,
            event=event.value,
            job_id=job_id,
            payload=payload,
            status=DeliveryStatus.PENDING,
            next_attempt_at=now,
        )
        for endpoint_id in listeners
    )


def _news_of(job: Job) -> JobNews:
    return JobNews(
        id=job.id,
        status=job.status,
        verdict=job.verdict,
        model=job.spec["model"],
        commit=job.plan["source"]["commit"],
        metadata=job.spec["metadata"],
        artifact_id=job.artifact.id if job.artifact else None,
        serve_command=job.serve_command,
        error=Problem(**job.error) if job.error else None,
        retry_of=job.retry_of,
    )
