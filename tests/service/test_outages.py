"""The production shape, with pools that share no disk, and one outside system failing at a time."""

import math
import signal
import time

import psutil
import pytest

from tests.support.faulty_link import faulty_link
from tests.support.hub_server import Hub, RefusalError, Repo, running_hub
from tests.support.servers import wait_for
from tests.support.standin.step import weights_of

pytestmark = pytest.mark.slow

LEASE_SECONDS = 6
MULTIPART_BYTES = 9 * 2**20


class MoodyHub(Hub):
    """It serves models, after answering with each of `refusals`."""

    refusals = ()

    def answer(self, method, path, query, headers, body):
        if self.refusals:
            status, *self.refusals = self.refusals
            return status, {"error": "Not now"}, {"Retry-After": "0"}
        if path.startswith("/team/gated/"):
            raise RefusalError(403, "Access is restricted", "GatedRepo")
        if path.startswith("/api/models/team/") and "/tree/" not in path:
            name = "/".join(path.split("/")[3:5])
            if repo := self.repos.get(name):
                siblings = [{"rfilename": file, "size": len(content)} for file, content in repo.files.items()]
                return 200, {"id": name, "sha": repo.sha, "siblings": siblings}, {}
        path = f"/datasets{path}" if "/resolve/" in path else path.replace("/models/", "/datasets/")
        return super().answer(method, path, query, headers, body)


@pytest.fixture(scope="module")
def site(production, s3, tmp_path_factory):
    with faulty_link(s3.environment["AWS_ENDPOINT_URL"]) as link, running_hub(MoodyHub) as hub:
        site = production(
            AWS_ENDPOINT_URL=link.url,
            AWS_MAX_ATTEMPTS=1,  # Or boto3 would hide the faults.
            AWS_RESPONSE_CHECKSUM_VALIDATION="when_required",
            QUANTKILN_LEASE_SECONDS=LEASE_SECONDS,
            QUANTKILN_RETRY_SECONDS=0.05,
            **hub.environment(tmp_path_factory.mktemp("hub")),
        )
        files = {path.name: path.read_bytes() for path in site.model.iterdir()}
        hub.repos = {f"team/{name}": Repo(files) for name in ("llama", "gated")}
        site.link, site.hub = link, hub
        site.workers = {pool: site.start_worker(pool, wait=False) for pool in ("quantize", "verify")}
        for worker in site.workers.values():
            site.wait_for_worker(worker)
        yield site


def warnings_of(site, job):
    return " ".join(event["message"] for event in site.events(job["id"]) if event["type"] == "warning")


def test_a_checkpoint_and_an_upload_travel_through_s3(site):
    text = "".join(f"Line {number} says something of its own.\n" for number in range(3000))
    dataset = site.client.post("/v1/datasets?name=lines.txt", content=text).json()["id"]
    calibration = {"dataset": dataset, "samples": 16, "max_length": 128}
    job = site.wait(site.submit(calibration=calibration, metadata={"quantize": {"size": MULTIPART_BYTES}}))
    weights = site.client.get(f"/v1/artifacts/{job['artifact']['id']}/files/model.safetensors").content
    assert (job["verdict"], weights == weights_of(job["id"], MULTIPART_BYTES)) == ("verified", True)
    assert not list(site.folder.glob("*/store")) + list(site.folder.glob("*/*.db"))
    assert site.client.get("/readyz").status_code == 200


def test_a_broken_upload_is_sent_again_without_quantizing_again(site):
    site.link.cut_uploads = 2
    job = site.wait(site.submit(metadata={"quantize": {"size": MULTIPART_BYTES}}))
    assert (job["verdict"], site.link.cut_uploads) == ("verified", 0)
    assert "The store failed" in warnings_of(site, job)


def test_an_upload_that_never_works_fails_the_job_and_leaves_nothing(site, s3):
    url = site.environment["QUANTKILN_STORAGE_URL"]
    before, site.link.cut_uploads = s3.keys(url), math.inf
    job = site.wait(site.submit(metadata={"quantize": {"size": MULTIPART_BYTES}}))
    site.link.cut_uploads = 0
    assert (job["error"]["code"], job["artifact"]) == ("storage_unavailable", None)
    wait_for(lambda: s3.keys(url) <= before, "the small files that did arrive to be deleted")
    assert not s3.client().list_multipart_uploads(Bucket=s3.BUCKET).get("Uploads")


@pytest.mark.parametrize(("times", "code"), [(1, None), (math.inf, "checkpoint_corrupted")])
def test_a_corrupted_download_is_never_verified(site, times, code):
    site.link.damage_downloads = times
    job = site.wait(site.submit(metadata={"quantize": {"size": 500_000}}))
    site.link.damage_downloads = 0
    assert (job["error"] and job["error"]["code"], "verification" in job["reports"]) == (code, code is None)
    assert "model.safetensors arrived damaged" in warnings_of(site, job)


def test_a_busy_hub_at_submission(site):
    site.hub.refusals = [429]
    assert site.client.post("/v1/plans", json=site.spec(model="team/llama")).json()["problems"] == []
    site.hub.refusals = [503] * 50
    reply = site.client.post("/v1/jobs", json=site.spec(model="team/llama"))
    site.hub.refusals = []
    assert (reply.status_code, reply.json()["code"], reply.headers["Retry-After"]) == (503, "hub_unavailable", "5")


@pytest.mark.parametrize(("model", "code"), [("team/gated", "gated_model"), ("team/absent", "model_not_found")])
def test_a_model_that_the_hub_will_not_give_is_refused(site, model, code):
    reply = site.client.post("/v1/jobs", json=site.spec(model=model))
    [problem] = reply.json()["problems"]
    assert (reply.status_code, problem["code"], "HF_TOKEN" in problem["hint"]) == (422, code, True)


def test_a_busy_hub_delays_a_job_and_does_not_fail_it(site, gate):
    steps = ["wait", "real fetch", "quantize"]
    job_id = site.submit(model="team/llama", verify=None, metadata={"steps": steps, "wait": gate.orders()})
    gate.wait()
    site.hub.refusals = [429, 503] * 4  # More than one attempt puts up with.
    gate.open()
    assert site.wait(job_id)["status"] == "succeeded"
    assert any("The Hub did not deliver" in e["message"] for e in site.events(job_id) if e["type"] == "stage.lost")
    assert "model.safetensors" in site.hub.downloaded


def test_a_job_submitted_while_redis_is_down_runs_when_it_is_back(site, redis):
    redis.stop()
    try:
        job_id = site.submit(verify=None)
        ready = site.client.get("/readyz")
        assert (ready.status_code, ready.json()["detail"]) == (503, "Not answering: broker.")
    finally:
        redis.start()
    assert site.wait(job_id)["status"] == "succeeded"


def test_work_goes_on_through_a_database_outage_longer_than_the_lease(site, postgres, gate):
    job_id = site.submit(verify=None, metadata={"quantize": gate.orders(print="before"), "audit": {"print": "during"}})
    gate.wait()
    started = len(gate.arrivals())
    postgres.stop()
    try:
        assert site.client.get(f"/v1/jobs/{job_id}").json()["code"] == "database_unavailable"
        gate.open()
        time.sleep(LEASE_SECONDS + 1)
    finally:
        postgres.start()
    assert (site.wait(job_id)["status"], len(gate.arrivals())) == ("succeeded", started)
    assert "during" in site.log(job_id)


def test_a_frozen_worker_is_replaced_and_its_work_is_dropped_when_it_wakes(site, gate):
    frozen = site.workers["quantize"]
    job_id = site.submit(verify=None, metadata={"quantize": gate.orders()})
    stale = psutil.Process(gate.wait()["pid"])
    frozen.send_signal(signal.SIGSTOP)
    spare = site.start_worker("quantize", machine="spare")
    gate.wait(2)
    frozen.send_signal(signal.SIGCONT)
    wait_for(lambda: "dropped its work" in site.output_of(frozen), "the frozen worker to give up")
    assert not stale.is_running()

    frozen.terminate()
    frozen.wait()
    gate.open()
    site.workers["quantize"] = spare
    assert site.wait(job_id)["stages"][0]["worker"] == spare.name


def test_a_job_that_kills_its_worker_every_time_fails_and_the_queue_goes_on(site):
    killer = site.submit(metadata={"quantize": {"daemon": True, "kill_worker": True}})
    for _ in range(3):
        assert site.workers["quantize"].wait() == -signal.SIGKILL
        site.workers["quantize"] = site.start_worker("quantize", wait=False)
    job = site.wait(killer)
    assert (job["error"]["code"], job["stages"][0]["attempts"]) == ("worker_lost", 3)
    assert site.wait(site.submit())["status"] == "succeeded"
    wait_for(lambda: not site.strays() and not list(site.folder.glob("machine-quantize/scratch/job_*")), "leftovers")
