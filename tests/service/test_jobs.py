"""Submitting, reading, cancelling and retrying jobs over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from app.core.protocol import StepEvent
from app.services import events
from app.services.leases import Update


def stage_statuses(job):
    return [stage["status"] for stage in job["stages"]]


def test_a_job_goes_through_both_stages(any_kiln):
    kiln = any_kiln
    reply = kiln.client.post("/v1/jobs", json=kiln.spec())
    job = reply.json()
    assert (reply.status_code, reply.headers["Location"]) == (201, f"/v1/jobs/{job['id']}")
    assert (job["status"], job["verdict"], job["artifact"]) == ("queued", "pending", None)
    assert job["plan"]["modules"]["quantized"] == 14

    kiln.work("quantize")
    job = kiln.job(job["id"])
    assert (job["status"], stage_statuses(job)) == ("running", ["succeeded", "queued"])
    assert job["artifact"]["status"] == "pending"
    assert kiln.client.get(f"/v1/jobs/{job['id']}/card").json()["code"] == "card_not_found"

    kiln.work("verify")
    job = kiln.job(job["id"])
    assert (job["status"], job["verdict"], job["error"], job["waiting"]) == ("succeeded", "verified", None, None)
    assert set(job["reports"]) == {"audit", "verification"}
    assert "vllm serve ." in job["serve_command"]
    assert "Verified in transformers" in kiln.client.get(f"/v1/jobs/{job['id']}/card").text
    changes = [event["type"] for event in kiln.events(job["id"]) if event["type"].startswith("job.")]
    assert changes == ["job.queued", "job.running", "job.succeeded"]


def test_a_spec_may_be_yaml(kiln):
    reply = kiln.client.post("/v1/jobs", content=yaml.safe_dump(kiln.spec(priority=7)))
    assert (reply.status_code, reply.json()["spec"]["priority"]) == (201, 7)


def test_without_verify_the_job_says_not_verified(kiln):
    job = kiln.finished_job(verify=None)
    assert (job["status"], job["verdict"], job["artifact"]["status"]) == ("succeeded", "not verified", "not verified")
    assert stage_statuses(job) == ["succeeded", "skipped"]


def test_a_benchmark_alone_runs_the_verify_stage_but_verifies_nothing(kiln):
    job = kiln.finished_job(verify=None, benchmark={})
    assert (stage_statuses(job), job["verdict"]) == (["succeeded", "succeeded"], "not verified")


def test_a_running_job_shows_its_step_progress_and_log(any_kiln):
    kiln = any_kiln
    job_id = kiln.submit()
    lease = kiln.claim(kiln.add_worker("quantize"))
    steps = [{"name": "fetch", "status": "succeeded", "seconds": 1.5}, {"name": "quantize", "status": "running"}]
    layer = StepEvent(type="progress", message="Layer 3", done=3, total=30, seconds_left=27)
    kiln.heartbeat(lease, Update(steps, [("quantize", layer)], "one \0 two\n"))

    stage = kiln.job(job_id)["stages"][0]
    assert (stage["status"], stage["step"], stage["attempts"]) == ("running", "quantize", 1)
    assert stage["progress"] == {"message": "Layer 3", "done": 3, "total": 30, "seconds_left": 27}
    *_, before, last = kiln.events(job_id)
    assert kiln.client.get(f"/v1/jobs/{job_id}/events?after={before['id']}").json()["data"] == [last]
    assert (last["step"], last["done"]) == ("quantize", 3)

    first = kiln.client.get(f"/v1/jobs/{job_id}/logs")
    kiln.heartbeat(lease, Update(steps, log="three\n"))
    rest = kiln.client.get(f"/v1/jobs/{job_id}/logs", params={"after": first.headers["Quantkiln-Log-Cursor"]})
    assert (first.text, rest.text) == ("one \ufffd two\n", "three\n")


def test_a_long_log_keeps_its_start_and_its_end(kiln, monkeypatch):
    monkeypatch.setattr(events, "LOG_HEAD_CHARACTERS", 6)
    monkeypatch.setattr(events, "LOG_TAIL_CHARACTERS", 6)
    job_id = kiln.submit()
    lease = kiln.claim(kiln.add_worker("quantize"))
    for line in range(10, 30):
        kiln.heartbeat(lease, Update([], log=f"{line}\n"))
    assert kiln.log(job_id) == "10\n11\n\n[... earlier lines dropped ...]\n28\n29\n"


def test_the_list_pages_filters_and_searches(any_kiln):
    kiln = any_kiln
    ids = [kiln.submit(metadata={"team": team}) for team in ("Red", "100%", "red\0", "blue", "green")]
    kiln.client.post(f"/v1/jobs/{ids[0]}/cancel")

    def listed(**query):
        page = kiln.client.get("/v1/jobs", params=query).json()
        return [ids.index(job["id"]) for job in page["data"]], page["has_more"]

    assert listed(limit=3) == ([4, 3, 2], True)
    assert listed(limit=2, after=ids[2]) == ([1, 0], False)
    assert listed(status="cancelled") == ([0], False)
    assert listed(q="RED llama") == ([2, 0], False)
    assert listed(q="red", status="queued") == ([2], False)
    assert listed(q="%") == ([1], False)
    assert listed(q="\0") == ([], False)


def test_an_idempotency_key_makes_one_job(any_kiln):
    kiln = any_kiln

    def post(**fields):
        return kiln.client.post("/v1/jobs", json=kiln.spec(**fields), headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: post(), range(6)))
    assert {(reply.status_code, reply.json()["id"]) for reply in replies} == {(201, replies[0].json()["id"])}
    assert sum("Idempotent-Replayed" in reply.headers for reply in replies) == 5
    assert len(kiln.client.get("/v1/jobs").json()["data"]) == 1
    other = post(priority=1)
    assert (other.status_code, other.json()["code"]) == (409, "idempotency_key_reused")


def test_cancelling_a_waiting_job_ends_it_at_once(any_kiln):
    job_id = any_kiln.submit()
    for _ in range(2):
        job = any_kiln.client.post(f"/v1/jobs/{job_id}/cancel").json()
        assert (job["status"], stage_statuses(job)) == ("cancelled", ["cancelled", "skipped"])
    assert any_kiln.claim(any_kiln.add_worker("quantize")) is None


def test_a_finished_job_cannot_be_cancelled_nor_an_unfinished_one_retried(kiln):
    late = kiln.client.post(f"/v1/jobs/{kiln.finished_job()['id']}/cancel")
    early = kiln.client.post(f"/v1/jobs/{kiln.submit()}/retry")
    assert [(r.status_code, r.json()["code"]) for r in (late, early)] == [
        (409, "job_finished"),
        (409, "job_not_finished"),
    ]


@pytest.mark.parametrize("ending", ["quality_gate_failed", "cancel"])
def test_a_retry_verifies_again_without_quantizing_again(any_kiln, ending):
    kiln = any_kiln
    first = kiln.submit()
    kiln.work("quantize")
    if ending == "cancel":
        kiln.client.post(f"/v1/jobs/{first}/cancel")
    else:
        kiln.work("verify", error=ending)

    retry = kiln.client.post(f"/v1/jobs/{first}/retry").json()
    assert (retry["retry_of"], stage_statuses(retry)) == (first, ["reused", "queued"])
    assert (retry["artifact"]["built_by"], set(retry["reports"])) == (first, {"audit"})
    kiln.work("verify")
    assert kiln.job(retry["id"])["verdict"] == "verified"
    assert kiln.job(first)["artifact"]["status"] == ("not verified" if ending == "cancel" else "failed")


def test_what_failed_its_audit_can_be_downloaded_but_is_never_reused(kiln):
    first = kiln.submit(reuse=True)
    kiln.work("quantize", error="audit_failed")
    job = kiln.job(first)
    assert (job["status"], job["artifact"]["status"], job["reports"]["audit"]["passed"]) == ("failed", "failed", False)
    assert "FAILED" in kiln.client.get(f"/v1/artifacts/{job['artifact']['id']}/files/README.md").text

    retry = kiln.client.post(f"/v1/jobs/{first}/retry").json()
    assert stage_statuses(retry) == stage_statuses(kiln.job(kiln.submit(reuse=True))) == ["queued", "pending"]


def test_a_card_that_cannot_be_written_is_reported_and_the_job_still_ends(kiln):
    job_id = kiln.submit(verify=None)
    kiln.work("quantize", reports={"audit": {"not": "a report"}})
    assert kiln.job(job_id)["status"] == "succeeded"
    assert any("card could not be written" in event["message"] for event in kiln.events(job_id))
