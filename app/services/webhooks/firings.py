"""Recording the events that triggers receive. Nothing here waits on the Hub: a sender wants its answer at once."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict
from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.core.errors import QuantkilnError
from app.core.webhooks import FiringStatus, TriggerKind
from app.db.base import new_id, utcnow
from app.db.engine import database_now
from app.db.webhooks import Firing, Trigger
from app.services.context import Service
from app.services.errors import NotFoundError
from app.services.paging import Page, newest_first, page_of
from app.services.webhooks import views
from app.services.webhooks.payloads import Reading, read_event
from app.services.webhooks.signatures import is_standard
from app.services.webhooks.triggers import find_trigger

# A generic call with no id is a redelivery only for this long. Or one whose body never varies would build only once.
_SAME_BODY_WINDOW = timedelta(hours=1)


def record_firing(service: Service, trigger: Trigger, headers: Mapping[str, str], body: bytes) -> views.Firing:
    """For a call whose signature has been checked. A payload that cannot be read is recorded, then refused."""
    refusal = None
    try:
        reading = read_event(trigger, headers, body)
    except QuantkilnError as error:
        refusal, reading = error, Reading("unknown", error.problem.message, error.problem.code)
    if not trigger.enabled and not reading.reason:
        reading = reading.ignored("trigger_disabled", "The trigger is disabled.")
    delivery_id = _delivery_id(trigger.kind, headers)
    event_key = _event_key(trigger.kind, delivery_id, reading, body)

    with service.db.write() as session:
        find_trigger(session, trigger.id, lock=True)
        firing = session.scalar(select(Firing).where(Firing.trigger_id == trigger.id, Firing.event_key == event_key))
        anonymous = trigger.kind is TriggerKind.GENERIC and not delivery_id
        if firing and anonymous and firing.created_at < utcnow() - _SAME_BODY_WINDOW:
            firing.event_key = firing.id  # It stays on record, and gives up its key.
            session.flush()
            firing = None
        if firing is None:
            firing = Firing(id=new_id("fir"), trigger_id=trigger.id, event_key=event_key, times_received=0)
        firing.times_received += 1
        # An event that made no job is judged afresh, so that redelivering it is the way to try again.
        if firing.status is not FiringStatus.PENDING and not firing.job_id:
            for name, value in asdict(reading).items():
                setattr(firing, name, value)
            firing.delivery_id, firing.tries = delivery_id and delivery_id[:256], 0
            firing.problems = [refusal.problem.model_dump()] if refusal else []
            if reading.reason:
                firing.status = FiringStatus.FAILED if refusal else FiringStatus.IGNORED
                firing.finished_at = utcnow()
            else:
                firing.status, firing.finished_at = FiringStatus.PENDING, None
                firing.spec, firing.next_attempt_at = trigger.spec, database_now(session)
        session.add(firing)
    if refusal:
        raise refusal
    return views.Firing.model_validate(firing)


def show_firing(session: Session, trigger_id: str, firing_id: str) -> views.Firing:
    firing = session.get(Firing, firing_id)
    if firing is None or firing.trigger_id != trigger_id:
        raise NotFoundError("firing", firing_id)
    return views.Firing.model_validate(firing)


def list_firings(
    session: Session,
    trigger_id: str | None = None,
    *,
    status: FiringStatus | None = None,
    after: str | None = None,
    limit: int = 20,
) -> Page[views.Firing]:
    """Newest first, of one trigger or of all."""
    query = select(Firing)
    if trigger_id is not None:
        query = query.where(Firing.trigger_id == find_trigger(session, trigger_id).id)
    if status:
        query = query.where(Firing.status == status)
    return page_of(session, newest_first(query, Firing.id, after), limit, views.Firing.model_validate)


def _delivery_id(kind: TriggerKind, headers: Mapping[str, str]) -> str | None:
    if is_standard(kind, headers):
        return headers.get("webhook-id")
    if kind is TriggerKind.HUGGINGFACE:
        return None
    return headers.get("x-github-delivery") or headers.get("idempotency-key")


def _event_key(kind: TriggerKind, delivery_id: str | None, reading: Reading, body: bytes) -> str:
    if delivery_id:
        body = f"id {delivery_id}".encode()
    elif kind is TriggerKind.HUGGINGFACE and reading.commit:  # The Hub sends no id, and the rest of a body may vary.
        body = f"move {reading.ref} {reading.previous_revision} {reading.commit}".encode()
    return hashlib.sha256(body).hexdigest()
