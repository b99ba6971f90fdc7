"""Celery, as a doorbell. A wake-up names no job, so one that is lost or repeated does no harm.

Each worker has a queue of its own. Workers differ, and on a shared queue the bell could ring at one that cannot hold
the job while the one that can sleeps on.
"""

import fcntl
import logging
import sqlite3
import threading
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from celery import Celery

from app.core.errors import QuantkilnError

WAKE_TASK = "quantkiln.wake"

_SQLITE = "sqla+sqlite:///"
_TIMEOUTS = {"socket_timeout": 5, "socket_connect_timeout": 2, "socket_keepalive": True}

log = logging.getLogger(__name__)


def make_celery(url: str) -> Any:
    if not url.startswith((_SQLITE, "redis://", "rediss://", "redis+socket://")):
        hint = "Use redis://HOST:PORT/0, or unset it."
        raise QuantkilnError("invalid_setting", "QUANTKILN_BROKER_URL is not a supported URL.", hint)
    celery = Celery("quantkiln", broker=url, set_as_current=False)
    celery.conf.update(
        # kombu 5.7 hands transport options to SQLAlchemy, which refuses them.
        broker_transport_options={} if url.startswith(_SQLITE) else _TIMEOUTS,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        task_ignore_result=True,
        worker_enable_remote_control=False,
        worker_prefetch_multiplier=0,
        worker_redirect_stdouts=False,
    )
    return celery


def queue_of(worker_id: str) -> str:
    return f"quantkiln.{worker_id}"


class Broker:
    """The sending side."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._celery = make_celery(url)
        self._connection: Any = None
        self._lock = threading.Lock()

    def prepare(self, worker_id: str) -> None:
        """Call this first. On SQLite, kombu 5.7 crashes when two processes create a table at once."""
        if self._url.startswith(_SQLITE):
            with Path(f"{self._url.removeprefix(_SQLITE)}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                with self._celery.connection_for_write() as connection:
                    self._celery.amqp.queues[queue_of(worker_id)](connection.default_channel).declare()

    def ring(self, worker_ids: Iterable[str]) -> None:
        """Never raises: housekeeping rings again for as long as work waits."""
        if not self._lock.acquire(timeout=1):
            return
        try:
            for worker_id in worker_ids:
                connection = self._connect()
                self._celery.send_task(
                    WAKE_TASK, queue=queue_of(worker_id), connection=connection, retry=False, declare=[]
                )
        except Exception as error:
            log.warning("Could not wake the workers: %s", error)
            self._disconnect()
        finally:
            self._lock.release()

    def check(self) -> None:
        with self._celery.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)

    def tidy(self, gone_worker_ids: Iterable[str]) -> None:
        """Drop the queues of workers that are gone, and the delivered messages that kombu leaves in SQLite."""
        for worker_id in gone_worker_ids:
            with self._celery.connection_for_write() as connection:
                connection.ensure_connection(max_retries=0)
                queue = self._celery.amqp.queues[queue_of(worker_id)](connection.default_channel)
                queue.declare()  # kombu deletes only the bindings that this process knows of.
                queue.delete()
        if self._url.startswith(_SQLITE):
            with closing(sqlite3.connect(self._url.removeprefix(_SQLITE))) as database, database:
                if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'kombu_message'").fetchone():
                    database.execute("DELETE FROM kombu_message WHERE NOT visible")

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _connect(self) -> Any:
        if self._connection is None:
            self._connection = self._celery.connection_for_write()
            self._connection.ensure_connection(max_retries=0)  # Left to itself, kombu would try for ever.
        return self._connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(Exception):
                connection.release()
