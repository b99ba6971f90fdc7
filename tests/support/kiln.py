"""The application in this process, with a client and keys. The test plays the workers, and no chore runs by itself."""

import shutil
import tempfile
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from fastapi.testclient import TestClient

from app.core.errors import Problem
from app.core.hardware import Stage, WorkerFacts
from app.core.manifest import ManifestEntry, sha256_of
from app.core.states import Role
from app.db.base import new_id, utcnow
from app.db.models import StageRun
from app.db.schema import migrate
from app.server import create_app
from app.services import leases
from app.services.context import open_service
from app.services.keys import create_key
from app.services.workers import LiveWorker, register_worker
from app.settings import Settings
from tests.support.standin.model import blank_llama
from tests.support.standin.step import AUDIT, VERIFICATION, write_checkpoint

QUANTIZERS = {"gptqmodel": "7.6.0", "llmcompressor": "0.15.0"}
NO_NEWS = leases.Update(steps=[])


class JobCalls:
    """For a class that has `client` and `model`."""

    def spec(self, **fields):
        return {"model": str(self.model), "benchmark": None, "reuse": False, **fields}

    def submit(self, **fields):
        """The new job's id."""
        reply = self.client.post("/v1/jobs", json=self.spec(**fields))
        assert reply.status_code == 201, reply.text
        return reply.json()["id"]

    def job(self, job_id):
        reply = self.client.get(f"/v1/jobs/{job_id}")
        assert reply.status_code == 200, reply.text
        return reply.json()

    def events(self, job_id):
        events = []
        while True:
            after = events[-1]["id"] if events else 0
            page = self.client.get(f"/v1/jobs/{job_id}/events", params={"after": after}).json()
            events += page["data"]
            if not page["has_more"]:
                return events

    def log(self, job_id):
        return self.client.get(f"/v1/jobs/{job_id}/logs").text


class Kiln(JobCalls):
    def __init__(self, folder, **settings):
        self.root = folder / "models"
        self.model = blank_llama(self.root / "llama")
        self.settings = Settings(**{"home": folder / "home", "local_roots": [self.root], **settings})
        self.service = open_service(self.settings)
        migrate(self.service.db)
        with self.service.db.write() as session:
            self.keys = {role.value: create_key(session, role, role.value)[1] for role in Role}
        self.app = create_app(self.service)
        self.client = self.client_as("admin")

    def client_as(self, role):
        """`None` gives a client with no key."""
        return TestClient(self.app, headers={"Authorization": f"Bearer {self.keys[role]}"} if role else {})

    def add_worker(self, pool, **facts):
        facts["versions"] = QUANTIZERS | facts.get("versions", {})
        facts = WorkerFacts(**{"pool": pool, "ram_bytes": 2**40, "disk_bytes": 2**40, **facts})
        worker_id = new_id("wrk")
        worker = LiveWorker(worker_id, f"{pool}-{worker_id[-4:]}", facts, utcnow())
        with self.service.db.write() as session:
            register_worker(session, worker, 3600)
        return worker

    def claim(self, worker):
        with self.service.db.write() as session:
            return leases.claim(session, worker, lambda _: worker.facts.gpus, 3600)

    def heartbeat(self, lease, update=NO_NEWS):
        with self.service.db.write() as session:
            return leases.heartbeat(session, lease, update, 3600)

    def finish(self, worker, lease, error=None, reports=None):
        """End a stage as a worker would. `error` is a code; with `audit_failed` the checkpoint is still stored."""
        builds = lease.stage is Stage.QUANTIZE
        stored = self.upload(lease) if builds and error in (None, "audit_failed") else None
        passed = {"passed": error is None}
        own = {"audit": AUDIT | passed} if stored else {} if builds else {"verification": VERIFICATION | passed}
        problem = error and Problem(code=error, message=f"The stage met {error}.", hint="Try something else.")
        outcome = leases.Outcome(lease.reports | own | (reports or {}), problem, stored)
        with self.service.db.write() as session:
            leases.finish(session, self.settings, worker, lease, NO_NEWS, outcome)

    def work(self, pool, error=None, reports=None):
        """Have a new worker take the pool's next stage to its end. Returns the job's id."""
        worker = self.add_worker(pool)
        lease = self.claim(worker)
        self.finish(worker, lease, error, reports)
        return lease.job_id

    def finished_job(self, **fields):
        job_id = self.submit(**fields)
        while (job := self.job(job_id))["waiting"]:
            self.work(next(stage["name"] for stage in job["stages"] if stage["status"] == "queued"))
        return job

    def expire(self, lease):
        with self.service.db.write() as session:
            session.get_one(StageRun, lease.run_id).lease_expires_at = utcnow() - timedelta(hours=1)

    def reap(self, lease):
        with self.service.db.write() as session:
            leases.reap(session, self.settings, lease.run_id)

    def upload(self, lease):
        root = Path(tempfile.mkdtemp(dir=self.settings.home))
        write_checkpoint(root, lease.job_id)
        parts = {"files": [], "evidence": []}
        for part, folder in (("files", root / "checkpoint"), ("evidence", root / "evidence")):
            for path in sorted(path for path in folder.rglob("*") if path.is_file()):
                name = path.relative_to(folder).as_posix()
                parts[part].append(ManifestEntry(path=name, size=path.stat().st_size, sha256=sha256_of(path)))
                self.service.store.put(f"checkpoints/{lease.checkpoint_id}/{part}/{name}", path, lambda _: None)
        shutil.rmtree(root)
        return leases.StoredFiles(**parts)


@contextmanager
def open_kiln(folder, **settings):
    kiln = Kiln(folder, **settings)
    try:
        yield kiln
    finally:
        kiln.service.close()
