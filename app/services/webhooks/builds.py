"""Turning recorded events into jobs. A job and the end of its firing are one transaction, so each event builds once."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import Select, exists, select
from sqlalchemy.orm import Session, aliased

from app import hub
from app.core.errors import Problem, QuantkilnError
from app.core.hub_errors import HUB_UNAVAILABLE
from app.core.spec import Spec
from app.core.states import JobStatus
from app.core.webhooks import EventType, FiringStatus
from app.db.base import utcnow
from app.db.engine import database_now, is_outage
from app.db.models import Job
from app.db.webhooks import Firing, Trigger
from app.services.admission import Build, accept_spec
from app.services.context import Service
from app.services.jobs import create_job
from app.services.scheduling import wake_workers
from app.services.webhooks import views
from app.services.webhooks.outbox import announce
from app.services.webhooks.payloads import TAG
from app.settings import reveal

# With the default `retry_seconds`, an outage of the Hub is waited out for about a day.
_MOST_TRIES = 100
_LONGEST_WAIT_SECONDS = 900

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Candidate:
    build: Build
    inputs_digest: str
    compared: bool  # False when the Hub would not say what is in the files.


def build_firings(service: Service) -> None:
    """Settle every firing that is due. Those of one trigger go in order, whichever process takes them."""
    while service.settings.build_triggers and (firing := _claim(service)):
        try:
            _settle(service, firing, _prepare(service, firing))
        except QuantkilnError as error:
            _fail(service, firing, error.problems)
        except Exception as error:
            if is_outage(error):
                raise
            log.exception("Could not build %s", firing.id)
            hint = "The server's log has the traceback. Redeliver the event to try again."
            _fail(service, firing, [Problem(code="internal_error", message="The server met an error.", hint=hint)])


def _due(session: Session) -> Select[Firing]:
    earlier = aliased(Firing)
    ahead = exists().where(
        earlier.status == FiringStatus.PENDING, earlier.trigger_id == Firing.trigger_id, earlier.id < Firing.id
    )
    due = (Firing.status == FiringStatus.PENDING) & (Firing.next_attempt_at <= database_now(session))
    return select(Firing).where(due, ~ahead).order_by(Firing.id).limit(1)


def _claim(service: Service) -> Firing | None:
    with service.db.read() as session:  # An idle service takes no write lock.
        if session.scalar(_due(session)) is None:
            return None
    with service.db.write() as session:
        firing = session.scalar(_due(session).with_for_update(skip_locked=True))
        if firing:
            firing.next_attempt_at = database_now(session) + timedelta(seconds=service.settings.lease_seconds)
        return firing


def _prepare(service: Service, firing: Firing) -> _Candidate | None:
    """None when the commit changes no file that a job reads."""
    spec = Spec.model_validate({**(firing.spec or {}), **({"revision": firing.revision} if firing.revision else {})})
    token = reveal(service.settings.hf_token)
    if firing.previous_revision and firing.revision:
        before = _content_if_any(spec.model, firing.previous_revision, token)
        if before and before == hub.content_id(spec.model, firing.revision, token):
            return None
    build = accept_spec(service, spec)
    source, wrapper = build.plan.source, build.plan.wrapper
    content = hub.content_id(source.id, source.commit, token) if source.commit else source.fingerprint
    inputs = [content or source.fingerprint, wrapper and wrapper.fingerprint, build.dataset_digest, firing.spec]
    return _Candidate(build, hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest(), bool(content))


def _content_if_any(model: str, commit: str, token: str | None) -> str | None:
    """An earlier commit may be gone, or not yet a whole model."""
    try:
        return hub.content_id(model, commit, token)
    except QuantkilnError as error:
        if error.problem.code == HUB_UNAVAILABLE:
            raise
        return None


def _settle(service: Service, claimed: Firing, candidate: _Candidate | None) -> None:
    with service.db.write() as session:
        firing = _lock_pending(session, claimed)
        if firing is None:
            return
        if candidate is None:
            _end(firing, FiringStatus.IGNORED, "model_unchanged", "The commit changes no file that a build reads.")
        elif earlier := _already_built(session, firing, candidate.inputs_digest):
            firing.job_id = earlier
            _end(firing, FiringStatus.IGNORED, "already_built", f"{earlier} has the same files and the same spec.")
        else:
            firing.job_id, firing.inputs_digest = create_job(session, candidate.build).id, candidate.inputs_digest
            note = "" if candidate.compared else " The Hub gave no content ids, so the files could not be compared."
            _end(firing, FiringStatus.SUBMITTED, None, f"Submitted as {firing.job_id}.{note}")
    wake_workers(service)


def _already_built(session: Session, firing: Firing, inputs_digest: str) -> str | None:
    """Only the latest job counts: going back to earlier files is a change."""
    submitted = select(Firing).where(Firing.trigger_id == firing.trigger_id, Firing.status == FiringStatus.SUBMITTED)
    last = session.scalar(submitted.order_by(Firing.finished_at.desc()).limit(1))
    if last is None or last.inputs_digest != inputs_digest:
        return None
    # An event with no revision asks for a build as such, unless it is the release of the tag that was just pushed.
    if not firing.revision and not (firing.ref == last.ref and (firing.ref or "").startswith(TAG)):
        return None
    standing = Job.status.not_in([JobStatus.FAILED, JobStatus.CANCELLED])
    return session.scalar(select(Job.id).where(Job.id == last.job_id, standing))


def _fail(service: Service, claimed: Firing, problems: Sequence[Problem]) -> None:
    with service.db.write() as session:
        firing = _lock_pending(session, claimed)
        if firing is None:
            return
        firing.tries += 1
        if all(problem.code == HUB_UNAVAILABLE for problem in problems) and firing.tries < _MOST_TRIES:
            wait = min(service.settings.retry_seconds * 2 ** (firing.tries - 1), _LONGEST_WAIT_SECONDS)
            firing.next_attempt_at = database_now(session) + timedelta(seconds=wait)
            firing.reason, firing.message = HUB_UNAVAILABLE, f"{problems[0].message} It will be tried again."
            return
        _end(firing, FiringStatus.FAILED, problems[0].code, problems[0].message)
        firing.problems = [problem.model_dump() for problem in problems]
        announce(session, EventType.FIRING_FAILED, lambda: views.Firing.model_validate(firing))


def _lock_pending(session: Session, claimed: Firing) -> Firing | None:
    """None when its trigger was deleted, or when the claim ran out and another process got there first."""
    session.get(Trigger, claimed.trigger_id, with_for_update=True)
    firing = session.get(Firing, claimed.id, with_for_update=True)
    return firing if firing and firing.status is FiringStatus.PENDING else None


def _end(firing: Firing, status: FiringStatus, reason: str | None, message: str) -> None:
    firing.status, firing.reason, firing.message = status, reason, message
    firing.next_attempt_at, firing.finished_at = None, utcnow()
