"""Sending the outbox: claim, send, record. A process that dies between the three leaves a claim that runs out."""

import json
import logging
import random
import threading
import time
from datetime import timedelta
from email.utils import parsedate_to_datetime
from http import HTTPStatus

from sqlalchemy import ColumnElement, exists, select
from sqlalchemy.orm import Session
from standardwebhooks.webhooks import Webhook

from app import __version__, outbound
from app.core.errors import Problem, QuantkilnError
from app.core.webhooks import DeliveryStatus
from app.db.base import utcnow
from app.db.engine import database_now
from app.db.webhooks import Delivery, Endpoint
from app.services.context import Service
from app.services.webhooks.views import Attempt
from app.settings import Settings

_ATTEMPTS_KEPT = 30
_LONGEST_RETRY_AFTER_SECONDS = 86_400
_TURN_SECONDS = 3  # A thread then ends, so that none long outlives the housekeeping that started it.

log = logging.getLogger(__name__)


class Sender:
    """The chore. Each endpoint has a thread of its own, so a slow receiver holds up no other."""

    def __init__(self) -> None:
        self._threads: dict[str, threading.Thread] = {}

    def __call__(self, service: Service) -> None:
        self._threads = {key: thread for key, thread in self._threads.items() if thread.is_alive()}
        for endpoint_id in endpoints_with_work(service):
            if endpoint_id not in self._threads:
                self._threads[endpoint_id] = threading.Thread(target=_turn, args=(service, endpoint_id), daemon=True)
                self._threads[endpoint_id].start()


def endpoints_with_work(service: Service) -> list[str]:
    with service.db.read() as session:
        return list(session.scalars(select(Endpoint.id).where(exists().where(_is_due(session)))))


def send_next(service: Service, endpoint_id: str) -> bool:
    """Make one attempt at the endpoint's delivery that has been due for longest. False when none is due."""
    with service.db.write() as session:
        due = select(Delivery, Endpoint).where(Endpoint.id == endpoint_id, _is_due(session))
        first = due.order_by(Delivery.next_attempt_at, Delivery.id).limit(1)
        row = session.execute(first.with_for_update(of=Delivery, skip_locked=True)).first()
        if row is None:
            return False
        delivery, endpoint = row
        delivery.claim += 1
        claim_seconds = 2 * service.settings.webhook_timeout_seconds
        delivery.next_attempt_at = database_now(session) + timedelta(seconds=claim_seconds)
    attempt, asked_seconds = _attempt(service.settings, endpoint, delivery)
    with service.db.write() as session:
        if attempt.status_code == HTTPStatus.GONE:
            _disable(session, endpoint)
        _record(session, service.settings, delivery, attempt, asked_seconds)
    return True


def _turn(service: Service, endpoint_id: str) -> None:
    deadline = time.monotonic() + _TURN_SECONDS
    try:
        while time.monotonic() < deadline and send_next(service, endpoint_id):
            pass
    except Exception:
        log.exception("Could not send webhooks to %s", endpoint_id)


def _is_due(session: Session) -> ColumnElement[bool]:
    pending = (Delivery.status == DeliveryStatus.PENDING) & (Delivery.next_attempt_at <= database_now(session))
    return pending & (Delivery.endpoint_id == Endpoint.id) & Endpoint.enabled


def _attempt(settings: Settings, endpoint: Endpoint, delivery: Delivery) -> tuple[Attempt, float]:
    """How it went, and how long the receiver asked to be left alone."""
    now, start = utcnow(), time.monotonic()
    body = json.dumps(delivery.payload, separators=(",", ":"))
    headers = {
        "Content-Type": "application/json",
        "User-Agent": f"Quantkiln/{__version__}",
        "webhook-id": delivery.id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(endpoint.secret).sign(delivery.id, now, body),
    }
    try:
        allowed, seconds = settings.webhook_allowed_networks, settings.webhook_timeout_seconds
        reply = outbound.post(endpoint.url, headers, body.encode(), allowed, seconds)
    except QuantkilnError as error:
        return Attempt(at=now, seconds=round(time.monotonic() - start, 3), error=error.problem), 0
    took, problem = round(time.monotonic() - start, 3), _problem_with(reply.status)
    attempt = Attempt(at=now, seconds=took, status_code=reply.status, response=reply.text, error=problem)
    return attempt, _seconds_in(reply.retry_after)


def _problem_with(status: int) -> Problem | None:
    if 200 <= status < 300:
        return None
    message = f"The receiver answered HTTP {status}."
    if 300 <= status < 400:
        return Problem(code="redirected", message=message, hint="Redirects are not followed. Give the final URL.")
    return Problem(code="rejected", message=message, hint="Only a 2xx status counts as delivered.")


def _seconds_in(retry_after: str) -> float:
    try:
        is_count = retry_after.isdecimal()
        seconds = float(retry_after) if is_count else (parsedate_to_datetime(retry_after) - utcnow()).total_seconds()
    except (ValueError, TypeError, OverflowError):
        return 0
    return min(seconds, _LONGEST_RETRY_AFTER_SECONDS)


def _disable(session: Session, called: Endpoint) -> None:
    endpoint = session.get(Endpoint, called.id, with_for_update={"key_share": True})
    if endpoint and endpoint.url == called.url:
        endpoint.enabled, endpoint.disabled_reason = False, "It answered 410 Gone."


def _record(session: Session, settings: Settings, claimed: Delivery, attempt: Attempt, asked_seconds: float) -> None:
    delivery = session.get(Delivery, claimed.id, with_for_update=True)
    if delivery is None:  # Its endpoint was deleted meanwhile.
        return
    delivery.attempts = [*delivery.attempts, attempt.model_dump(mode="json")][-_ATTEMPTS_KEPT:]
    if delivery.claim != claimed.claim:  # A later attempt, or a redelivery, has the last word.
        return
    waits = settings.webhook_retry_seconds[delivery.failures :]
    if attempt.error and waits and attempt.status_code != HTTPStatus.GONE:
        delivery.failures += 1
        wait = max(waits[0] * random.uniform(1, 1.1), asked_seconds)
        delivery.next_attempt_at = database_now(session) + timedelta(seconds=wait)
        return
    delivery.status = DeliveryStatus.FAILED if attempt.error else DeliveryStatus.SUCCEEDED
    delivery.next_attempt_at, delivery.finished_at = None, utcnow()
    if attempt.error:
        log.warning("Gave up on %s to %s: %s", delivery.id, delivery.endpoint_id, attempt.error.message)
