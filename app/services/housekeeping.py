"""The chores that the API runs in the background. Several API processes may run them at once."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from time import monotonic

from app.services.context import Service
from app.services.garbage import collect_garbage
from app.services.leases import expired_runs, reap
from app.services.retention import expire_artifacts, remove_stale_uploads
from app.services.scheduling import wake_workers
from app.services.webhooks.builds import build_firings
from app.services.webhooks.sender import Sender
from app.services.workers import forget_gone_workers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chore:
    name: str
    every_seconds: float
    run: Callable[[Service], object]


def chores() -> list[Chore]:
    return [
        Chore("reap leases", 1, Reaper()),
        Chore("wake workers", 1, wake_workers),
        Chore("build firings", 0.5, build_firings),
        Chore("send webhooks", 0.5, Sender()),
        Chore("collect garbage", 2, collect_garbage),
        Chore("expire artifacts", 3600, expire_artifacts),
        Chore("remove stale uploads", 3600, remove_stale_uploads),
        Chore("tidy the broker", 300, tidy_broker),
    ]


class Reaper:
    """Reaps only once the database has answered for a whole lease.

    An outage lets every lease run out. The workers have gone on working, and need a moment to say so.
    """

    def __init__(self) -> None:
        self._answering_since: float | None = None

    def __call__(self, service: Service) -> None:
        since, self._answering_since = self._answering_since, None
        with service.db.write() as session:
            expired = expired_runs(session)
        self._answering_since = since or monotonic()
        if monotonic() - self._answering_since >= service.settings.lease_seconds:
            for run_id in expired:
                with service.db.write() as session:
                    reap(session, service.settings, run_id)


def tidy_broker(service: Service) -> None:
    with service.db.write() as session:
        gone = forget_gone_workers(session, gone_for=timedelta(minutes=10))
    service.broker.tidy(gone)


@contextmanager
def housekeeping(service: Service) -> Iterator[None]:
    """Run each chore in a thread of its own, so that a slow one holds up no other."""
    stop = threading.Event()
    threads = [threading.Thread(target=_repeat, args=(service, c, stop), name=c.name, daemon=True) for c in chores()]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join(timeout=5)


def _repeat(service: Service, chore: Chore, stop: threading.Event) -> None:
    failing = False
    while not stop.is_set():
        try:
            chore.run(service)
            failing = False
        except Exception:
            if not failing:  # Once an outage, not once a second.
                log.exception("Could not %s", chore.name)
            failing = True
        stop.wait(chore.every_seconds)
