"""An attempt's line to the database: heartbeats that carry its progress and log, and at last its outcome."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

from sqlalchemy.exc import SQLAlchemyError

from app.core.protocol import StepEvent
from app.db.base import Json
from app.db.engine import is_outage
from app.services import leases
from app.services.context import Service
from app.services.leases import Lease, LeaseLostError, Outcome, Update
from app.services.workers import LiveWorker

BEAT_SECONDS = 0.5

# While the database is away, or a step floods, the newest of each are kept.
_MOST_EVENTS = 1000
_MOST_LOG_CHARACTERS = 2**20

log = logging.getLogger(__name__)


class Reporter:
    def __init__(self, service: Service, lease: Lease, steps: Sequence[str]) -> None:
        self.unwanted = threading.Event()
        """Set once the job is cancelled or the lease is refused. A database that does not answer never sets it."""
        self.cancelled = False
        self._service, self._lease = service, lease
        self._extra = {"job_id": lease.job_id}
        self._steps: list[Json] = [{"name": name, "status": "pending"} for name in steps]
        self._current: Json = {"name": ""}
        self._began = 0.0
        self._events: list[tuple[str, StepEvent]] = []
        self._log = ""
        self._lock = threading.Lock()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def begin_step(self, name: str) -> None:
        with self._lock:
            self._current = next(s for s in self._steps if s["name"] == name and s["status"] == "pending")
            self._current["status"], self._began = "running", time.monotonic()
        self.event(StepEvent(type="progress", message="Started"))
        self.write(f"==> {self._lease.stage}: {name}\n")

    def end_step(self, *, succeeded: bool) -> None:
        with self._lock:
            seconds = round(time.monotonic() - self._began, 2)
            self._current |= {"status": "succeeded" if succeeded else "failed", "seconds": seconds}

    def event(self, event: StepEvent) -> None:
        with self._lock:
            self._events.append((self._current["name"], event))
            if len(self._events) > _MOST_EVENTS:
                del self._events[next((i for i, (_, e) in enumerate(self._events) if e.type == "progress"), 0)]

    def write(self, text: str) -> None:
        with self._lock:
            self._log += text
            if len(self._log) > _MOST_LOG_CHARACTERS:
                self._log = "[... lines dropped ...]\n" + self._log[-_MOST_LOG_CHARACTERS // 2 :]

    def commit(self, worker: LiveWorker, outcome: Outcome, stopping: threading.Event) -> bool:
        """Returns whether the outcome was accepted. Hours of work may hang on it, so it outwaits an outage."""

        def finish(update: Update) -> None:
            with self._service.db.write() as session:
                leases.finish(session, self._service.settings, worker, self._lease, update, outcome)

        tries_when_stopping = 5
        while tries_when_stopping:
            try:
                self._send(finish)
            except LeaseLostError:
                return False
            except SQLAlchemyError as error:
                if not is_outage(error):
                    raise
                log.warning("Could not commit %s yet: %s", self._lease.job_id, error, extra=self._extra)
                tries_when_stopping -= stopping.is_set()
                time.sleep(BEAT_SECONDS)
            else:
                return True
        return False

    def _beat(self) -> None:
        seconds = self._service.settings.lease_seconds

        def heartbeat(update: Update) -> None:
            with self._service.db.write() as session:
                if leases.heartbeat(session, self._lease, update, seconds):
                    self.cancelled = True
                    self.unwanted.set()

        failing = False
        while not self._done.wait(BEAT_SECONDS):
            try:
                self._send(heartbeat)
                failing = False
            except LeaseLostError:
                self.unwanted.set()
                return
            except Exception as error:
                if not failing:
                    log.warning(
                        "A heartbeat of %s failed, and work goes on: %s", self._lease.job_id, error, extra=self._extra
                    )
                failing = True

    def _send(self, deliver: Callable[[Update], None]) -> None:
        with self._lock:
            update = Update([dict(step) for step in self._steps], self._events, self._log)
            self._events, self._log = [], ""
        try:
            deliver(update)
        except Exception:
            with self._lock:
                self._events[:0] = update.events
                self._log = update.log + self._log
            raise
