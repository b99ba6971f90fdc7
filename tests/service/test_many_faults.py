"""200 jobs on three workers, while every part is killed, frozen, flushed or restarted. Only the steps are stand-ins."""

import hashlib
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psycopg
import pytest

from tests.support.receiver import LOOPBACK, running_receiver
from tests.support.servers import wait_for
from tests.support.standin.step import weights_of

pytestmark = pytest.mark.slow

SEED = int(os.environ.get("FAULT_SEED", "2026"))
LEASE_SECONDS = 3
POOLS = ("quantize", "quantize", "verify")
FAULTS = {"kill_worker": 5, "stop_worker": 2, "freeze_worker": 4, "kill_api": 2, "flush_redis": 3, "restart_redis": 2,
          "restart_postgres": 2}  # fmt: skip
JOBS = 200


class Saboteur:
    def __init__(self, site, postgres, redis, chance):
        self.site, self.chance = site, chance
        self.flush_redis, self.restart_redis, self.restart_postgres = redis.flush, redis.restart, postgres.restart
        self.workers = [site.start_worker(pool, machine=slot, wait=False) for slot, pool in enumerate(POOLS)]
        self.thaws = []

    def query(self, statement):
        with psycopg.connect(self.site.environment["QUANTKILN_DATABASE_URL"]) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def unfinished(self):
        assert [worker.name for worker in self.workers if worker.poll() is not None] == [], "A worker died by itself."
        return self.query("SELECT count(*) FROM jobs WHERE finished_at IS NULL")[0][0]

    def kill_worker(self, number=signal.SIGKILL):
        slot = self._victim()
        self.workers[slot].send_signal(number)
        self.workers[slot].wait()
        self.workers[slot] = self.site.start_worker(POOLS[slot], machine=slot, wait=False)

    def stop_worker(self):
        self.kill_worker(signal.SIGTERM)

    def freeze_worker(self):
        worker = self.workers[self._victim()]
        worker.send_signal(signal.SIGSTOP)
        self.thaws.append(threading.Timer(2.5 * LEASE_SECONDS, worker.send_signal, [signal.SIGCONT]))
        self.thaws[-1].start()

    def kill_api(self):
        self.site.api.kill()
        self.site.api.wait()
        self.site.api = self.site.start_api()

    def _victim(self):
        """A busy worker, where there is one."""
        busy = {name for [name] in self.query("SELECT worker_name FROM stage_runs WHERE status = 'running'")}
        slots = self.chance.sample(range(len(POOLS)), len(POOLS))
        return next((slot for slot in slots if self.workers[slot].name in busy), slots[0])


def submit_until_accepted(site, number):
    metadata = {"number": number, "steps": ["quantize"], "quantize": {"sleep": 0.1}}
    spec = site.spec(metadata=metadata, **({"verify": None} if number % 2 else {}))

    def accepted():
        with suppress(httpx.TransportError):
            reply = site.client.post("/v1/jobs", json=spec, headers={"Idempotency-Key": f"job-{number}"})
            assert reply.status_code in (201, 503), reply.text
            return reply.json().get("id")

    return wait_for(accepted, "the API", 300)


def test_no_job_is_lost_or_committed_twice(production, postgres, redis, s3):
    chance = random.Random(SEED)
    faults = chance.sample(list(FAULTS), k=sum(FAULTS.values()), counts=FAULTS.values())
    site = production(
        QUANTKILN_LEASE_SECONDS=LEASE_SECONDS,
        QUANTKILN_MAX_ATTEMPTS=50,
        QUANTKILN_RETRY_SECONDS=0.1,
        QUANTKILN_WEBHOOK_ALLOWED_NETWORKS=LOOPBACK,
        QUANTKILN_WEBHOOK_TIMEOUT_SECONDS=3,
        QUANTKILN_WEBHOOK_RETRY_SECONDS=",".join("1" * 20),
    )
    saboteur = Saboteur(site, postgres, redis, chance)
    query = saboteur.query
    with running_receiver() as receiver, ThreadPoolExecutor(1) as submitter:
        receiver.replies.extend(chance.choice([(204, {}, b""), (500, {}, b"")]) for _ in range(60))
        assert site.client.post("/v1/webhook-endpoints", json={"url": receiver.url}).status_code == 201
        submissions = []
        for wave, fault in enumerate(faults):
            numbers = range(wave * JOBS // len(faults), (wave + 1) * JOBS // len(faults))
            submissions += [submitter.submit(submit_until_accepted, site, number) for number in numbers]
            time.sleep(chance.uniform(0, 0.5))
            getattr(saboteur, fault)()
            submissions[-1].result()
            wait_for(lambda: saboteur.unfinished() <= 12, f"progress after {fault}", 300)
        job_ids = [submission.result() for submission in submissions]
        wait_for(lambda: not saboteur.unfinished(), "the last job", 300)
        wait_for(lambda: not query("SELECT 1 FROM deliveries WHERE status = 'pending' LIMIT 1"), "webhooks", 300)
    for thaw in saboteur.thaws:
        thaw.join()

    attempts = Counter(status for [status] in query("SELECT status FROM stage_runs"))
    print(f"seed {SEED}: {len(faults)} faults, attempts {dict(attempts)}, {len(receiver.requests)} webhook requests")
    assert attempts["lost"] > 0, "No fault met a running stage."

    assert len(set(job_ids)) == JOBS
    assert sorted(query("SELECT id, status FROM jobs")) == [(job_id, "succeeded") for job_id in sorted(job_ids)]
    assert attempts["succeeded"] == JOBS + JOBS // 2
    assert sorted(query("SELECT job_id FROM events WHERE type = 'job.succeeded'")) == sorted(zip(job_ids))
    checkpoints = query("SELECT id, built_by, files FROM checkpoints")
    assert sorted(built_by for _, built_by, _ in checkpoints) == sorted(job_ids)
    for _, job_id, files in checkpoints:
        assert hashlib.sha256(weights_of(job_id)).hexdigest() in [file["sha256"] for file in files]

    messages = {request.headers["webhook-id"]: request.message for request in receiver.requests}
    changes = query("SELECT job_id, type FROM events WHERE type LIKE 'job.%'")
    assert Counter((message["data"]["id"], message["type"]) for message in messages.values()) == Counter(changes)
    assert query("SELECT DISTINCT status FROM deliveries") == [("succeeded",)]

    wait_for(lambda: not site.strays() and not list(site.folder.glob("machine-*/scratch/job_*")), "leftovers to go")
    query("UPDATE garbage SET due_at = now()")
    wait_for(lambda: not query("SELECT 1 FROM garbage"), "the garbage to be collected")
    stored = Counter(key.split("/")[1] for key in s3.keys(site.environment["QUANTKILN_STORAGE_URL"]))
    assert stored == {checkpoint_id: 4 for checkpoint_id, _, _ in checkpoints}
