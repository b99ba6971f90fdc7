"""Real Celery workers on the embedded parts, with steps that misbehave."""

import signal
from pathlib import Path

import psutil
import pytest

from tests.support.deployment import Deployment
from tests.support.servers import wait_for
from tests.support.standin.step import weights_of

pytestmark = pytest.mark.slow

HF_TOKEN = "hf_not_a_real_token"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    variables = {
        "HF_TOKEN": HF_TOKEN,
        "HF_HUB_ETAG_TIMEOUT": "7",
        "VLLM_API_KEY": "private",
        "AWS_SECRET_ACCESS_KEY": "private",
        "QUANTKILN_PUBLISH_TOKEN": "private",
        "QUANTKILN_STEP_ENV": "EXTRA",
        "EXTRA": "wanted",
        "QUANTKILN_RETRY_SECONDS": 0.1,
    }
    with Deployment(tmp_path_factory.mktemp("runtime") / ("deep-" * 20), **variables) as site:
        site.start_api()
        site.workers = {pool: site.start_worker(pool, wait=False) for pool in ("quantize", "verify")}
        for worker in site.workers.values():
            site.wait_for_worker(worker)
        yield site


def assert_nothing_left(site):
    assert site.strays() == []
    assert [path for path in (site.home / "scratch").rglob("*") if path.name != "resume"] == []


def stored_checkpoints(site):
    return set((site.home / "store").glob("checkpoints/*"))


def test_both_pools_run_a_job(site):
    job = site.wait(site.submit())
    assert (job["status"], job["verdict"]) == ("succeeded", "verified")
    assert [stage["worker"] for stage in job["stages"]] == [worker.name for worker in site.workers.values()]
    steps = [(step["name"], step["status"]) for stage in job["stages"] for step in stage["steps"]]
    assert steps == [(name, "succeeded") for name in ("quantize", "audit", "upload", "download", "verify")]
    weights = site.client.get(f"/v1/artifacts/{job['artifact']['id']}/files/model.safetensors").content
    assert weights == weights_of(job["id"])
    assert f"==> verify: verify\nstand-in verify of {job['id']}\n" in site.log(job["id"])
    assert_nothing_left(site)


def test_progress_and_log_arrive_while_a_step_runs(site, gate):
    job_id = site.submit(verify=None, metadata={"quantize": gate.orders(print="10%\r\x1b[1m50%\x1b[0m")})
    wait_for(lambda: site.log(job_id).endswith("\n50%\n"), "the log")
    stage = wait_for(lambda: (s := site.job(job_id)["stages"][0])["progress"]["done"] and s, "progress")
    assert (stage["step"], stage["progress"]["total"], stage["progress"]["seconds_left"]) == ("quantize", 2, 5)
    busy = [worker["job_id"] for worker in site.client.get("/v1/workers").json()["data"] if worker["status"] == "busy"]
    assert busy == [job_id]
    gate.open()
    assert site.wait(job_id)["status"] == "succeeded"


def test_a_step_gets_only_what_it_needs(site, new_gate):
    fetch, quantize = new_gate(), new_gate()
    orders = {"fetch": fetch.orders(print="token: $HF_TOKEN"), "quantize": quantize.orders()}
    job_id = site.submit(verify=None, metadata={"steps": ["fetch", "quantize"], **orders})
    assert fetch.wait()["environment"]["HF_TOKEN"] == HF_TOKEN
    fetch.open()

    trace = quantize.wait()
    environment, workspace = trace["environment"], Path(trace["request"]["workspace"]["root"])
    assert not [name for name, value in environment.items() if value in ("private", HF_TOKEN) or "KILN_HOME" in name]
    assert (environment["HF_HUB_ETAG_TIMEOUT"], environment["EXTRA"]) == ("7", "wanted")
    assert environment["CUDA_VISIBLE_DEVICES"], "An empty value breaks vLLM on a CPU."
    tmpdir = Path(environment["TMPDIR"])
    assert Path(trace["cwd"]).is_relative_to(workspace)
    assert tmpdir.resolve().is_relative_to(workspace)
    assert len(str(tmpdir / ("u" * 36))) <= 107 < len(str(workspace))
    quantize.open()

    site.wait(job_id)
    assert "token: [redacted]\n" in site.log(job_id)
    assert not tmpdir.parent.exists()


@pytest.mark.parametrize(
    ("orders", "code", "words"),
    [
        ({"signal": "SIGKILL"}, "out_of_memory", "SIGKILL"),
        ({"signal": "SIGSEGV"}, "step_crashed", "SIGSEGV"),
        ({"signal": "SIGTERM"}, "step_crashed", "SIGTERM"),
        ({"exit": 3, "print": "last words"}, "step_crashed", "status 3 and left no result. Its last line: last words"),
        ({"exit": 0}, "step_crashed", "left no result"),
        ({"fail": "its_own_code"}, "its_own_code", "told to fail"),
    ],
)
def test_a_dead_step_fails_the_job_with_a_code_a_hint_and_its_log(site, orders, code, words):
    job = site.wait(site.submit(metadata={"quantize": orders}))
    assert (job["status"], job["error"]["code"], job["artifact"]) == ("failed", code, None)
    assert words in job["error"]["message"]
    assert job["error"]["hint"]
    assert [step["status"] for step in job["stages"][0]["steps"]] == ["failed", "skipped", "skipped"]
    assert "stand-in quantize" in site.log(job["id"])
    assert_nothing_left(site)


@pytest.mark.parametrize("step", ["audit", "verify"])
def test_a_checkpoint_that_fails_a_check_is_kept_with_its_report(site, step):
    job = site.wait(site.submit(metadata={step: {"fail": "missed"}}))
    assert (job["error"]["code"], job["artifact"]["status"]) == ("missed", "failed")
    assert job["reports"]["audit" if step == "audit" else "verification"]["passed"] is False
    assert site.client.get(f"/v1/artifacts/{job['artifact']['id']}/archive").status_code == 200


def test_cancelling_leaves_no_process_and_no_artifact(site, gate):
    before = stored_checkpoints(site)
    job_id = site.submit(metadata={"quantize": {"resumable": True}, "audit": gate.orders(daemon=True)})
    gate.wait()
    assert len(site.strays()) == 3  # The supervisor, the step and its daemon.
    site.client.post(f"/v1/jobs/{job_id}/cancel")
    job = site.wait(job_id)
    assert (job["status"], job["artifact"], stored_checkpoints(site)) == ("cancelled", None, before)
    assert_nothing_left(site)


def test_nothing_outlives_a_step_that_succeeds(site):
    assert site.wait(site.submit(verify=None, metadata={"audit": {"daemon": True}}))["status"] == "succeeded"
    assert_nothing_left(site)


def test_nothing_outlives_a_killed_supervisor(site, gate):
    job_id = site.submit(metadata={"quantize": gate.orders()})
    psutil.Process(gate.wait()["pid"]).parent().kill()
    assert site.wait(job_id)["status"] == "failed"
    assert_nothing_left(site)


def test_a_passing_fault_is_tried_again_up_to_the_limit(site):
    job = site.wait(site.submit(metadata={"quantize": {"fail": "hub_unavailable"}}))
    assert (job["error"]["code"], job["stages"][0]["attempts"]) == ("hub_unavailable", 3)


def test_an_upload_reaches_the_steps_under_its_extension(site, gate):
    text = "text\n" + "".join(f"Row {number} says something of its own.\n" for number in range(3000))
    dataset = site.client.post("/v1/datasets?name=../my rows.csv", content=text).json()["id"]
    calibration = {"dataset": dataset, "samples": 16, "max_length": 128}
    job_id = site.submit(verify=None, calibration=calibration, metadata={"quantize": gate.orders()})
    path = Path(gate.wait()["request"]["dataset_file"])
    assert (path.name, path.read_text()) == ("dataset.csv", text)
    assert site.client.delete(f"/v1/datasets/{dataset}").json()["code"] == "dataset_in_use"
    gate.open()
    site.wait(job_id)


def test_a_damaged_checkpoint_is_caught_and_built_anew_by_a_retry(site, gate):
    blocker = site.submit(metadata={"verify": gate.orders()})
    gate.wait()
    before = stored_checkpoints(site)
    job_id = site.submit()
    wait_for(lambda: site.job(job_id)["artifact"], "the checkpoint")
    [folder] = stored_checkpoints(site) - before
    (folder / "files" / "model.safetensors").write_bytes(bytes(3000))
    gate.open()

    assert (site.wait(blocker)["error"], site.wait(job_id)["error"]["code"]) == (None, "checkpoint_corrupted")
    retry = site.wait(site.client.post(f"/v1/jobs/{job_id}/retry").json()["id"])
    assert (retry["verdict"], retry["artifact"]["built_by"]) == ("verified", retry["id"])


def test_sigterm_hands_work_back_and_the_next_attempt_resumes(site, gate):
    """The lease is a minute long, and nobody waits for it to run out."""
    job_id = site.submit(metadata={"quantize": gate.orders(resumable=True)})
    gate.wait()
    site.workers["quantize"].send_signal(signal.SIGTERM)
    assert site.workers["quantize"].wait() == 0
    job = site.job(job_id)
    assert (job["status"], job["waiting"]["code"], site.strays()) == ("queued", "no_worker", [])
    assert "stage.released" in [event["type"] for event in site.events(job_id)]

    gate.open()
    site.workers["quantize"] = site.start_worker("quantize")
    assert site.wait(job_id)["verdict"] == "verified"
    assert "2 saved" in site.log(job_id)
    assert_nothing_left(site)


def test_weights_swapped_under_a_step_fail_the_job_and_leave_nothing_to_resume(site, new_gate, tmp_path):
    fetch, quantize, weights = new_gate(), new_gate(), tmp_path.resolve() / "weights"
    weights.touch()
    orders = {"fetch": fetch.orders(), "quantize": quantize.orders()}
    job_id = site.submit(verify=None, metadata={"steps": ["fetch", "quantize"], **orders})
    (source := Path(fetch.wait()["request"]["workspace"]["root"], "source")).mkdir()
    (source / "model.safetensors").symlink_to(weights)
    fetch.open()
    (saved := Path(quantize.wait()["request"]["resume_folder"])).mkdir(exist_ok=True)
    (saved / "layer-0000.safetensors").touch()
    weights.unlink()
    weights.symlink_to(site.model / "model.safetensors")
    quantize.open()

    job = site.wait(job_id)
    assert (job["error"]["code"], job["artifact"], saved.exists()) == ("model_changed", None, False)
