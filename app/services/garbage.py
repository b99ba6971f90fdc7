"""Deleting from the store: noted in the transaction that drops the last reference, and done afterwards."""

from datetime import timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from app.db.base import utcnow
from app.db.models import Checkpoint, Dataset, Garbage
from app.services.context import Service

CHECKPOINTS = "checkpoints"
DATASETS = "datasets"


def discard(session: Session, prefix: str, delay: timedelta = timedelta()) -> None:
    """Have a folder deleted, unless a row names it by then."""
    session.add(Garbage(prefix=prefix, due_at=utcnow() + delay))


def collect_garbage(service: Service) -> int:
    """Delete some of what is due, and return how much."""
    with service.db.read() as session:
        due = session.execute(select(Garbage.id, Garbage.prefix).where(Garbage.due_at <= utcnow()).limit(100)).all()
        in_use = {prefix for _, prefix in due if _in_use(session, prefix)}
    for garbage_id, prefix in due:
        if prefix not in in_use:
            service.store.delete(prefix)
        with service.db.write() as session:
            session.execute(delete(Garbage).where(Garbage.id == garbage_id))
    return len(due)


def _in_use(session: Session, prefix: str) -> bool:
    # A writer whose connection broke during its commit cannot tell whether it went through. The table can.
    folder, name = prefix.split("/")
    key = Checkpoint.id if folder == CHECKPOINTS else Dataset.id
    return session.scalar(select(key).where(key == name)) is not None
