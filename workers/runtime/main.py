"""A worker as a process: Celery waits for wake-ups, and signals stop it."""

import argparse
import logging
import os
import signal
import socket
import sys
import threading
from typing import NoReturn

from app.broker import WAKE_TASK, make_celery, queue_of
from app.core.errors import QuantkilnError
from app.core.hardware import Stage
from app.db.schema import require_schema
from app.services.context import open_service
from app.services.logs import configure_logging
from app.settings import load_settings
from workers.runtime.supervisor import adopt_orphans
from workers.runtime.worker import Catalog, Worker

log = logging.getLogger(__name__)


def main(catalog: Catalog) -> NoReturn:
    parser = argparse.ArgumentParser(description="Started by `quantkiln worker`, `up` and `run`.")
    parser.add_argument("--pool", type=Stage, required=True)
    parser.add_argument("--name")
    parser.add_argument("--only-key", help="Take only the jobs that the key with this id submitted.")
    parser.add_argument("--attached", action="store_true", help="Stop when standard input closes.")
    options = parser.parse_args()
    if options.attached:
        threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        settings = load_settings()
        configure_logging(settings)
        service = open_service(settings)
        require_schema(service.db)
        name = options.name or f"{options.pool}@{socket.gethostname()}:{os.getpid()}"
        worker = Worker(service, options.pool, catalog, name, options.only_key)
    except QuantkilnError as error:
        sys.exit(f"The {options.pool} worker cannot start. {error} {error.problem.hint}")
    adopt_orphans()
    _serve(worker, settings.broker)


def _serve(worker: Worker, broker_url: str) -> NoReturn:
    def shut_down() -> NoReturn:
        # Celery's own shutdown waits for the broker, which may be down. No message is worth waiting for.
        worker.stopping.wait()
        worker.stop()
        log.info("%s has stopped", worker.identity.name)
        os._exit(0)

    def wake() -> None:
        worker.drain()

    celery = make_celery(broker_url)
    celery.task(wake, name=WAKE_TASK)
    # Threads, not prefork: a pool child would live on when its parent is killed, and keep the supervisor's pipe open.
    consumer = celery.WorkController(
        pool_cls="threads",
        concurrency=1,
        queues=[queue_of(worker.identity.id)],
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: worker.stopping.set())
    worker.start()
    threading.Thread(target=shut_down, daemon=True).start()
    facts = worker.identity.facts
    log.info("%s is ready, on %s", worker.identity.name, ", ".join(gpu.name for gpu in facts.gpus) or "the CPU")
    consumer.start()
    worker.stop()
    sys.exit("The worker's Celery consumer ended.")


def _stop_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
