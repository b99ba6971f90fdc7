"""A job's events and log. Writers hold the job's lock, so ids are committed in order and `after` misses nothing."""

from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from app.db.models import Event, Job, LogChunk, StageRun

# Of an attempt that logs more than this, the start and the end are kept.
LOG_HEAD_CHARACTERS = 2**20
LOG_TAIL_CHARACTERS = 4 * 2**20
_OMITTED = "\n[... earlier lines dropped ...]\n"


def add_event(session: Session, job: Job, kind: str, message: str, **details: Any) -> None:
    session.add(Event(job_id=job.id, type=kind, message=message, **details))


def notable_events(session: Session, job_id: str) -> list[Event]:
    """All but progress, oldest first."""
    notable = select(Event).where(Event.job_id == job_id, Event.type != "progress")
    return list(session.scalars(notable.order_by(Event.id)))


def append_log(session: Session, run: StageRun, text: str) -> None:
    session.add(LogChunk(run_id=run.id, position=run.log_length, text=text))
    tail_start = run.log_length - LOG_TAIL_CHARACTERS
    run.log_length += len(text)
    if tail_start > LOG_HEAD_CHARACTERS:
        middle = LogChunk.position.between(LOG_HEAD_CHARACTERS, tail_start)
        session.execute(delete(LogChunk).where(LogChunk.run_id == run.id, middle))


def read_log(session: Session, job_id: str, after: int = 0) -> tuple[str, int]:
    """The log past the cursor `after`, and the cursor to go on from."""
    chunks = select(LogChunk).join(StageRun).where(StageRun.job_id == job_id, LogChunk.id > after)
    parts = []
    ends: dict[int, int] = {}
    for chunk in session.scalars(chunks.order_by(LogChunk.id)):
        if chunk.position > ends.get(chunk.run_id, chunk.position):
            parts.append(_OMITTED)
        parts.append(chunk.text)
        ends[chunk.run_id] = chunk.position + len(chunk.text)
        after = chunk.id
    return "".join(parts), after
