"""The service's state as Prometheus metrics. They are read from the database, so every API process gives the same."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import product
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from app import __version__
from app.core.hardware import Stage
from app.core.states import JobStatus, RunStatus
from app.core.webhooks import DeliveryStatus, FiringStatus
from app.db.base import utcnow
from app.db.models import Checkpoint, Dataset, Job, StageRun
from app.db.webhooks import Delivery, Firing
from app.services.context import Service
from app.services.workers import live_workers

RECENT = timedelta(hours=1)
SIZES_SECONDS = 300
_RECENT_ATTEMPTS = 1000

log = logging.getLogger(__name__)


class ServiceCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._sizes: tuple[float, Metric] | None = None

    def collect(self) -> list[Metric]:
        try:
            with self._service.db.read() as session:
                state = [_jobs(session), *_queue(session), *_workers(session), *_recent(session), self._stored(session)]
                state += _webhooks(session)
        except SQLAlchemyError as error:
            log.warning("Could not read the metrics: %s", error)
            state = []
        return [
            _gauge("build_info", "The API's version.", ["version"], {(__version__,): 1}),
            _gauge("database_up", "Whether the database answered this scrape.", [], {(): bool(state)}),
            *state,
        ]

    def _stored(self, session: Session) -> Metric:
        """No index serves these sums, so they are kept for a while."""
        if self._sizes is None or time.monotonic() - self._sizes[0] >= SIZES_SECONDS:
            columns = {"checkpoints": Checkpoint.size, "datasets": Dataset.size}
            sizes = {(kind,): session.scalar(select(func.sum(column))) or 0 for kind, column in columns.items()}
            self._sizes = time.monotonic(), _gauge("stored_bytes", "Bytes in the store.", ["kind"], sizes)
        return self._sizes[1]


def _jobs(session: Session) -> Metric:
    counts = dict(session.execute(select(Job.status, func.count()).group_by(Job.status)).all())
    return _gauge("jobs", "Jobs, by status.", ["status"], {(status,): counts.get(status, 0) for status in JobStatus})


def _queue(session: Session) -> Iterator[Metric]:
    statuses = (RunStatus.QUEUED, RunStatus.RUNNING)
    group = StageRun.stage, StageRun.status
    counts = dict.fromkeys(product(Stage, statuses), 0)
    ages = {(stage,): 0.0 for stage in Stage}
    rows = select(*group, func.count(), func.min(StageRun.job_id)).where(StageRun.status.in_(statuses)).group_by(*group)
    for stage, status, count, oldest in session.execute(rows).all():
        counts[stage, status] = count
        if status is RunStatus.QUEUED:
            submitted = session.scalars(select(Job.created_at).where(Job.id == oldest)).one()
            ages[stage,] = (utcnow() - submitted).total_seconds()
    yield _gauge("stages", "Stages that wait or run.", ["stage", "status"], counts)
    yield _gauge("oldest_waiting_job_seconds", "Age of the oldest job that waits for the stage.", ["stage"], ages)


def _workers(session: Session) -> Iterator[Metric]:
    workers = live_workers(session)
    counts = Counter((worker.facts.pool, "busy" if worker.job_id else "idle") for worker in workers)
    pools = {labels: counts[labels] for labels in product(Stage, ("idle", "busy"))}
    yield _gauge("workers", "Workers that are alive.", ["pool", "status"], pools)
    gpus = {gpu.uuid for worker in workers for gpu in worker.facts.gpus}
    busy = gpus & {uuid for worker in workers for uuid in worker.busy_gpus}
    yield _gauge("gpus", "GPUs of those workers.", ["status"], {("idle",): len(gpus - busy), ("busy",): len(busy)})


def _recent(session: Session) -> Iterator[Metric]:
    columns = StageRun.stage, StageRun.status, StageRun.error, StageRun.started_at, StageRun.finished_at
    ends: Counter[tuple[str, ...]] = Counter()
    seconds: defaultdict[Stage, list[float]] = defaultdict(list)
    newest = select(*columns).order_by(StageRun.id.desc()).limit(_RECENT_ATTEMPTS)
    for stage, status, error, started_at, finished_at in session.execute(newest):
        if finished_at and utcnow() - finished_at < RECENT:
            ends[stage, status, error["code"] if error else ""] += 1
            if started_at and status is RunStatus.SUCCEEDED:
                seconds[stage].append((finished_at - started_at).total_seconds())
    yield _gauge("recent_attempts", "Attempts that ended in the last hour.", ["stage", "status", "code"], ends)
    quantiles = {
        (stage, str(quantile)): sorted(times)[math.ceil(quantile * len(times)) - 1]
        for (stage, times), quantile in product(seconds.items(), (0.5, 0.95))
    }
    yield _gauge("recent_stage_seconds", "How long the successful ones took.", ["stage", "quantile"], quantiles)


def _webhooks(session: Session) -> Iterator[Metric]:
    queues = {"deliveries": Delivery.status == DeliveryStatus.PENDING, "firings": Firing.status == FiringStatus.PENDING}
    counts = {(kind,): session.scalars(select(func.count()).where(pending)).one() for kind, pending in queues.items()}
    yield _gauge("pending_webhooks", "Deliveries to send, and firings to build.", ["kind"], counts)


def _gauge(name: str, meaning: str, labels: Sequence[str], values: Mapping[Any, float]) -> Metric:
    gauge = GaugeMetricFamily(f"quantkiln_{name}", meaning, labels=labels)
    for label_values, value in values.items():
        gauge.add_metric([str(label) for label in label_values], float(value))
    return gauge
