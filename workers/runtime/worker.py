"""A worker's life: register, and at each wake-up take stages until there are none."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from sqlalchemy.exc import SQLAlchemyError

from app.core.hardware import Gpu, Stage
from app.core.plan.resources import shortfall
from app.core.spec import Spec
from app.db.base import new_id, utcnow
from app.services import leases
from app.services.context import Service
from app.services.garbage import CHECKPOINTS, discard
from app.services.model_cache import hub_cache, prune_models
from app.services.scheduling import Candidate, gpus_wanted, wake_workers
from app.services.workers import LiveWorker, register_worker
from workers.runtime.attempt import Attempt, Host
from workers.runtime.locks import DeviceLocks
from workers.runtime.machine import describe_machine
from workers.runtime.scratch import free_disk, sweep_scratch
from workers.runtime.vllm import find_vllm
from workers.steps.catalog import Step

Catalog = Callable[[Stage, Spec], list[Step]]

_PRUNE_SECONDS = 300

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, service: Service, pool: Stage, catalog: Catalog, name: str, only_key_id: str | None) -> None:
        settings = service.settings
        vllm = find_vllm(settings) if pool is Stage.VERIFY else None
        self.stopping = threading.Event()
        self.identity = LiveWorker(new_id("wrk"), name, describe_machine(settings, pool, vllm), utcnow(), only_key_id)
        self._service, self._catalog = service, catalog
        self._host = Host(service, vllm, self.stopping)
        self._devices = DeviceLocks(settings.lock_dir)
        self._working = threading.Lock()
        self._presence = threading.Thread(target=self._stay_registered, name="presence", daemon=True)

    def start(self) -> None:
        self._service.broker.prepare(self.identity.id)
        self._register(self._service.settings.lease_seconds)
        self._presence.start()
        threading.Thread(target=self._prune_models, name="retention", daemon=True).start()

    def stop(self) -> None:
        """Returns once the stage in hand has been handed back."""
        self.stopping.set()
        self._presence.join(timeout=5)
        with suppress(SQLAlchemyError), self._working:
            self._register(seconds=0)
        wake_workers(self._service)

    def drain(self) -> None:
        with self._working:
            try:
                while not self.stopping.is_set() and self._take_one():
                    pass
            except SQLAlchemyError as error:  # Housekeeping rings again.
                log.warning("Could not claim work: %s", error)

    def _take_one(self) -> bool:
        service = self._service
        try:
            self._look_at_disk()
            with service.db.write() as session:
                lease = leases.claim(session, self.identity, self._reserve, service.settings.lease_seconds)
            if lease is None:
                return False
            log.info("Took the %s stage of %s", lease.stage, lease.job_id, extra={"job_id": lease.job_id})
            steps = self._catalog(lease.stage, lease.spec)
            accepted = Attempt(self._host, lease, steps, self._devices.descriptors).run(self.identity)
        finally:
            self._devices.release()
        if not accepted:
            log.warning("Lost the lease on %s, and dropped its work", lease.job_id, extra={"job_id": lease.job_id})
            with service.db.write() as session:  # It may have gone on uploading after its folder was cleared.
                discard(session, f"{CHECKPOINTS}/{lease.checkpoint_id}")
        wake_workers(service)
        return True

    def _reserve(self, candidate: Candidate) -> list[Gpu] | None:
        facts = self.identity.facts
        if not facts.gpus:
            return []
        count = gpus_wanted(candidate.spec, facts)
        large_enough = [
            gpu
            for gpu in sorted(facts.gpus, key=lambda gpu: gpu.memory_bytes)  # The larger stay free for larger jobs.
            if not shortfall(candidate.spec, candidate.plan, facts.model_copy(update={"gpus": [gpu] * count}))
        ]
        return self._devices.take(large_enough, min(count, len(large_enough)))

    def _look_at_disk(self) -> None:
        """Only between stages: the space that a running stage fills comes back when it ends."""
        scratch = self._service.settings.scratch
        sweep_scratch(scratch, self._service.settings.keep_scratch_days)
        facts = self.identity.facts.model_copy(update={"disk_bytes": free_disk(scratch)})
        self.identity = replace(self.identity, facts=facts)

    def _register(self, seconds: float) -> None:
        with self._service.db.write() as session:
            register_worker(session, self.identity, seconds)
        if health_file := self._service.settings.health_file:
            health_file.touch()

    def _prune_models(self) -> None:
        settings = self._service.settings
        while not self.stopping.is_set():
            try:
                prune_models(hub_cache(), settings.keep_models_days, settings.max_models_bytes)
            except Exception as error:
                log.warning("Could not prune the Hub cache: %s", error)
            self.stopping.wait(_PRUNE_SECONDS)

    def _stay_registered(self) -> None:
        seconds = self._service.settings.lease_seconds
        while not self.stopping.wait(min(seconds / 4, 5)):
            try:
                if self._working.acquire(blocking=False):
                    try:
                        self._look_at_disk()
                    finally:
                        self._working.release()
                self._register(seconds)
            except Exception as error:
                log.warning("Could not renew this worker's entry: %s", error)
