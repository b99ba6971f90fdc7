"""Who takes what, why jobs wait, and when a checkpoint is reused. On both databases."""

import os
from dataclasses import replace

import pytest

from app.core.hardware import Gpu
from app.core.states import Role
from app.services.keys import create_key
from app.services.transitions import lock_job
from app.services.workers import register_worker
from workers.runtime.locks import DeviceLocks


@pytest.fixture
def kiln(any_kiln):
    return any_kiln


def cards(*indices, gib=80):
    return [
        Gpu(index=i, uuid=f"GPU-{i}", name="H100", memory_bytes=int(gib * 2**30), compute_capability="9.0")
        for i in indices
    ]


def why(kiln, job_id):
    waiting = kiln.job(job_id)["waiting"]
    return waiting["code"], waiting["message"]


def test_higher_priority_goes_first_and_then_the_older(kiln):
    ids = [kiln.submit(priority=priority) for priority in (0, -5, 10, 0, 10)]
    assert [ids.index(kiln.work("quantize")) for _ in ids] == [2, 4, 0, 3, 1]
    assert [ids.index(kiln.work("verify")) for _ in ids] == [2, 4, 0, 3, 1]


def test_a_job_goes_only_to_a_worker_that_can_hold_it(kiln):
    wide, narrow = kiln.submit(gpus=2, priority=9), kiln.submit()
    assert why(kiln, wide) == ("no_worker", "No quantize worker is running.")
    tiny, single = kiln.add_worker("quantize", gpus=cards(0, 1, gib=0.1)), kiln.add_worker("quantize", gpus=cards(2))
    assert kiln.claim(tiny) is None
    assert kiln.claim(single).job_id == narrow

    code, message = why(kiln, wide)
    assert code == "no_worker_fits"
    assert "GPU memory" in message
    assert f"{single.name}: needs 2 GPUs" in message
    double = kiln.add_worker("quantize", gpus=cards(3, 4))
    assert why(kiln, wide)[0] == "starting"
    assert kiln.claim(double).job_id == wide
    assert kiln.job(wide)["stages"][0]["gpus"] == ["GPU-3", "GPU-4"]


def test_a_job_from_a_newer_version_does_not_block_the_queue(kiln):
    newer, plain = kiln.submit(), kiln.submit()
    with kiln.service.db.write() as session:
        job = lock_job(session, newer)
        job.spec = job.spec | {"field_of_the_future": True}  # SQLAlchemy does not see a change in place.
    assert kiln.work("quantize") == plain


def test_a_job_says_how_many_are_ahead(kiln):
    _, second, third = (kiln.submit() for _ in range(3))
    kiln.claim(kiln.add_worker("quantize"))
    assert [why(kiln, job_id)[1][-2] for job_id in (second, third)] == ["0", "1"]
    assert why(kiln, third)[0] == "workers_busy"


def test_a_worker_that_stops_renewing_is_gone(kiln):
    job_id, worker = kiln.submit(), kiln.add_worker("quantize", gpus=cards(0), versions={"torch": "2.13"})
    [listed] = kiln.client.get("/v1/workers").json()["data"]
    assert (listed["status"], listed["gpus"][0]["name"], listed["versions"]["torch"]) == ("idle", "H100", "2.13")
    with kiln.service.db.write() as session:
        register_worker(session, worker, seconds=0)
    assert (kiln.client.get("/v1/workers").json()["data"], why(kiln, job_id)[0]) == ([], "no_worker")


def test_pools_on_one_card_take_turns_by_the_jobs_order(kiln):
    first, second = kiln.submit(), kiln.submit()
    quantizer, verifier = (kiln.add_worker(pool, gpus=cards(0)) for pool in ("quantize", "verify"))
    kiln.finish(quantizer, kiln.claim(quantizer))
    assert kiln.claim(quantizer) is None
    lease = kiln.claim(verifier)
    assert (lease.job_id, why(kiln, second)[0]) == (first, "gpus_busy")
    kiln.finish(verifier, lease)
    assert kiln.claim(quantizer).job_id == second


def test_an_embedded_run_and_a_server_in_one_home_keep_to_their_own_jobs(kiln):
    with kiln.service.db.write() as session:
        key, kiln.keys["run"] = create_key(session, Role.WRITE)
    private = replace(kiln.add_worker("quantize"), only_key_id=key.id)
    with kiln.service.db.write() as session:
        register_worker(session, private, 3600)
    shared = kiln.submit()
    assert kiln.claim(private) is None
    own = kiln.client_as("run").post("/v1/jobs", json=kiln.spec(priority=9)).json()["id"]
    assert (kiln.claim(kiln.add_worker("quantize")).job_id, kiln.claim(private).job_id) == (shared, own)


def test_cards_are_locked_all_or_none(tmp_path):
    one, other, third = (DeviceLocks(tmp_path / "locks") for _ in range(3))
    assert one.take(cards(0, 1, 2), 2) == cards(0, 1)
    assert other.take(cards(0, 1, 2), 2) is None
    assert third.take(cards(0, 1, 2), 1) == cards(2)
    one.release()
    assert other.take(cards(0, 1, 2), 2) == cards(0, 1)


def reuses(kiln, **fields):
    job_id = kiln.submit(**{"reuse": True, **fields})
    reused = kiln.job(job_id)["stages"][0]["status"] == "reused"
    kiln.client.post(f"/v1/jobs/{job_id}/cancel")
    return reused


def test_only_the_same_model_recipe_and_data_are_reused(kiln):
    data = kiln.root / "data.txt"
    data.write_text("".join(f"Line {number} says something of its own.\n" for number in range(9000)))
    calibration = {"dataset": str(data), "samples": 16, "max_length": 128}
    kiln.finished_job(calibration=calibration)

    def reused(**fields):
        return reuses(kiln, **{"calibration": calibration, **fields})

    assert reused()
    assert reused(priority=3, metadata={"a": 1}, verify={"max_perplexity_ratio": 1.01}, method={"group_size": 128})
    assert not reused(reuse=False)
    assert not reused(method={"group_size": 64})
    assert not reused(modules={"preset": "mlp_only"})
    assert not reused(calibration=calibration | {"seed": 1})
    assert not reused(verify={"samples": 4})

    original = data.read_text()
    data.write_text(original.upper())
    assert not reused()
    data.write_text(original)
    assert reused()
    os.utime(kiln.model / "model.safetensors", (1, 1))
    assert not reused()


def test_a_worker_with_other_versions_builds_anew(kiln):
    kiln.submit()
    old = kiln.add_worker("quantize", versions={"gptqmodel": "7.6"})
    kiln.finish(old, kiln.claim(old))
    assert reuses(kiln)
    with kiln.service.db.write() as session:
        register_worker(session, old, seconds=0)
    job_id = kiln.submit(reuse=True)
    assert kiln.claim(kiln.add_worker("quantize", versions={"gptqmodel": "7.7"})).job_id == job_id


def test_a_twin_that_waited_reuses_what_was_built_meanwhile(kiln):
    first, twin = kiln.submit(reuse=True, verify=None), kiln.submit(reuse=True, verify=None)
    kiln.work("quantize")
    assert kiln.claim(kiln.add_worker("quantize")) is None
    assert (kiln.job(twin)["status"], kiln.job(twin)["artifact"]["built_by"]) == ("succeeded", first)
