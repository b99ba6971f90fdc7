"""Leases and fencing, on both databases."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import text
from sqlalchemy.exc import IntegrityError

from app.core.errors import QuantkilnError
from app.core.hardware import Stage
from app.db.engine import Database
from app.db.models import Job
from app.db.schema import is_current, migrate
from app.services import housekeeping, leases
from app.services.garbage import collect_garbage, discard
from app.services.transitions import lock_job, queue_stage
from tests.support.kiln import NO_NEWS


@pytest.fixture
def kiln(any_kiln):
    return any_kiln


def checkpoints(kiln):
    collect_garbage(kiln.service)
    return [path.name for path in (kiln.settings.home / "store").glob("checkpoints/*")]


def test_replayed_migrations_equal_the_models(database_url):
    database = Database(database_url)
    migrate(database)
    with database.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"compare_server_default": True})
        assert compare_metadata(context, Job.metadata) == []
    with database.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(QuantkilnError, match="newer Quantkiln"):
        is_current(database)
    database.engine.dispose()


def test_the_database_allows_a_job_one_open_attempt(kiln):
    job_id = kiln.submit()
    with pytest.raises(IntegrityError), kiln.service.db.write() as session:
        queue_stage(lock_job(session, job_id), Stage.VERIFY)


def test_racing_workers_never_get_the_same_stage(kiln):
    job_ids = [kiln.submit() for _ in range(12)]

    def drain(worker):
        return [lease.job_id for lease in iter(lambda: kiln.claim(worker), None)]

    with ThreadPoolExecutor(4) as pool:
        claimed = pool.map(drain, [kiln.add_worker("quantize") for _ in range(4)])
    assert sorted(job_id for some in claimed for job_id in some) == job_ids


def test_a_worker_that_lost_its_lease_can_write_nothing(kiln):
    job_id, slow, quick = kiln.submit(verify=None), kiln.add_worker("quantize"), kiln.add_worker("quantize")
    stale = kiln.claim(slow)
    kiln.reap(stale)
    assert kiln.job(job_id)["status"] == "running"
    kiln.expire(stale)
    kiln.reap(stale)
    assert kiln.job(job_id)["status"] == "queued"

    fresh = kiln.claim(quick)
    with pytest.raises(leases.LeaseLostError):
        kiln.heartbeat(stale)
    with pytest.raises(leases.LeaseLostError):
        kiln.finish(slow, stale)
    kiln.finish(quick, fresh)
    stage = kiln.job(job_id)["stages"][0]
    assert (stage["status"], stage["worker"], stage["attempts"]) == ("succeeded", quick.name, 2)
    assert checkpoints(kiln) == [fresh.checkpoint_id]


def test_a_late_heartbeat_saves_a_lease_that_nobody_has_reaped(kiln):
    job_id = kiln.submit()
    lease = kiln.claim(kiln.add_worker("quantize"))
    kiln.expire(lease)
    kiln.heartbeat(lease)
    kiln.reap(lease)
    assert kiln.job(job_id)["status"] == "running"


def test_a_commit_that_is_sent_again_counts_once_and_keeps_its_files(kiln):
    """As when the connection breaks before the first one is acknowledged."""
    kiln.submit()
    worker = kiln.add_worker("quantize")
    lease = kiln.claim(worker)
    kiln.finish(worker, lease)
    with pytest.raises(leases.LeaseLostError):
        kiln.finish(worker, lease)
    with kiln.service.db.write() as session:
        discard(session, f"checkpoints/{lease.checkpoint_id}")
    assert checkpoints(kiln) == [lease.checkpoint_id]


def test_lost_attempts_count_against_the_limit_and_handed_back_ones_do_not(kiln):
    job_id, worker = kiln.submit(), kiln.add_worker("quantize")
    for _ in range(kiln.settings.max_attempts):
        lease = kiln.claim(worker)
        with kiln.service.db.write() as session:
            leases.finish(session, kiln.settings, worker, lease, NO_NEWS, leases.Outcome({}, interrupted=True))
        lease = kiln.claim(worker)
        kiln.expire(lease)
        kiln.reap(lease)
    job = kiln.job(job_id)
    assert (job["status"], job["error"]["code"], job["stages"][0]["attempts"]) == ("failed", "worker_lost", 6)


def test_a_passing_fault_backs_off(kiln):
    job_id = kiln.submit()
    kiln.work("quantize", error="hub_unavailable")
    assert kiln.job(job_id)["waiting"]["code"] == "backing_off"
    assert kiln.claim(kiln.add_worker("quantize")) is None


def test_a_cancel_that_races_with_completion_gets_a_true_answer(kiln):
    worker, succeeded = kiln.add_worker("quantize"), []
    for order in ("cancel first", "finish first", *["together"] * 8):
        job_id, lease = kiln.submit(verify=None), kiln.claim(worker)
        calls = [(kiln.client.post, f"/v1/jobs/{job_id}/cancel"), (kiln.finish, worker, lease)]
        with ThreadPoolExecutor(2 if order == "together" else 1) as pool:
            futures = [pool.submit(*call) for call in (calls if order == "cancel first" else calls[::-1])]
        [reply] = filter(None, (future.result() for future in futures))
        job = kiln.job(job_id)
        ending = (reply.status_code, job["status"], job["artifact"] is not None)
        endings = {"cancel first": (200, "cancelled", False), "finish first": (409, "succeeded", True)}
        assert ending == endings[order] if order in endings else ending in endings.values()
        succeeded += [lease.checkpoint_id] * (job["status"] == "succeeded")
    assert sorted(checkpoints(kiln)) == succeeded


@pytest.mark.parametrize(("published", "served"), [(True, "team/model"), (False, ".")])
def test_a_job_names_its_repository_only_if_it_published_even_when_cancelled(kiln, published, served):
    job_id, worker = kiln.submit(publish={"repo": "team/model"}), kiln.add_worker("verify", can_publish=True)
    kiln.work("quantize")
    lease = kiln.claim(worker)
    kiln.client.post(f"/v1/jobs/{job_id}/cancel")
    publication = {
        "repo": "team/model",
        "url": "hub/team/model",
        "commit": "0",
        "private": True,
        "files": 1,
        "bytes": 1,
    }
    kiln.finish(worker, lease, reports={"publication": publication} if published else {})
    job = kiln.job(job_id)
    assert (job["status"], bool(job["reports"].get("publication"))) == ("cancelled", published)
    assert job["serve_command"].startswith(f"vllm serve {served} ")


def test_a_cancelled_job_whose_worker_vanished_still_ends(kiln):
    job_id = kiln.submit()
    lease = kiln.claim(kiln.add_worker("quantize"))
    assert kiln.client.post(f"/v1/jobs/{job_id}/cancel").json()["status"] == "running"
    assert kiln.heartbeat(lease) is True
    kiln.expire(lease)
    kiln.reap(lease)
    assert kiln.job(job_id)["status"] == "cancelled"


def test_nothing_is_reaped_until_the_database_has_answered_for_a_whole_lease(kiln, monkeypatch):
    job_id = kiln.submit()
    kiln.expire(kiln.claim(kiln.add_worker("quantize")))
    reaper = housekeeping.Reaper()

    def status_at(seconds):
        monkeypatch.setattr(housekeeping, "monotonic", lambda: 1000 + seconds)
        reaper(kiln.service)
        return kiln.job(job_id)["status"]

    assert status_at(0) == status_at(59) == "running"
    with monkeypatch.context() as outage, pytest.raises(ZeroDivisionError):
        outage.setattr(housekeeping, "expired_runs", lambda _: 1 / 0) or reaper(kiln.service)
    assert status_at(100) == status_at(159) == "running"
    assert status_at(160) == "queued"
