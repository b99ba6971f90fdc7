"""The commands, run as a user runs them."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from app.cli.client import Client
from app.core.errors import QuantkilnError
from app.db.schema import is_current
from tests.support.deployment import Deployment
from tests.support.faulty_link import faulty_link
from tests.support.servers import wait_for
from tests.support.standin.step import weights_of
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture
def bare(tmp_path):
    with Deployment(tmp_path) as site:
        yield site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("commands")) as site:
        site.start_api()
        for worker in [site.start_worker(pool, wait=False) for pool in ("quantize", "verify")]:
            site.wait_for_worker(worker)
        site.environment |= {"QUANTKILN_URL": site.url, "QUANTKILN_API_KEY": site.key}
        yield site


def test_keys_are_created_listed_and_revoked(site):
    created = site.cli("keys", "create", "--role", "read", "--name", "ci")
    [key] = created.stdout.splitlines()
    headers = {"Authorization": f"Bearer {key}"}
    assert site.client.get("/v1/jobs", headers=headers).status_code == 200
    listed = site.cli("keys", "list", "--json").stdout
    row = json.loads(listed)[-1]
    assert (row["name"], row["role"], key in listed) == ("ci", "read", False)
    assert site.cli("keys", "revoke", row["id"]).returncode == 0
    assert site.client.get("/v1/jobs", headers=headers).status_code == 401


def test_plan_needs_no_server_no_database_and_no_torch(bare):
    command = [sys.executable, "-X", "importtime", "-m", "app.cli", "plan", bare.write_spec(), "--json"]
    done = subprocess.run(command, env=bare.environment, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, json.loads(done.stdout)["modules"]["quantized"]) == (0, 14)
    assert imported & {"torch", "sqlalchemy", "fastapi", "celery", "pydantic"} == {"pydantic"}
    assert not bare.home.exists()


def test_plan_exits_1_on_problems(bare):
    table = bare.cli("plan", bare.write_spec(save_format="full_wrapper"))
    assert (table.returncode, "14 modules" in table.stdout, "full_wrapper" in table.stdout) == (1, True, True)
    typo = bare.cli("plan", bare.write_spec(methd="gptq"), "--json")
    assert (typo.returncode, json.loads(typo.stdout)["problems"][0]["code"]) == (1, "unknown_field")


def test_run_downloads_the_checkpoint_and_sums_up(site, tmp_path):
    output = tmp_path / "out"
    first = site.cli("run", site.write_spec(), "--output", output, "--json")
    job = json.loads(first.stdout)
    assert (first.returncode, (output / "model.safetensors").read_bytes()) == (0, weights_of(job["id"]))
    assert "done   verify" in first.stderr

    (output / "model-00002-of-00002.safetensors").touch()
    again = site.cli("run", site.write_spec(), "--output", output)
    for line in ("succeeded, verified", "10.00 -> 11.00 (+10.0%)", "not vLLM", f"vllm serve {output} ", "2.9 KiB"):
        assert line in again.stdout
    assert [path.name for path in output.glob("*.safetensors")] == ["model.safetensors"]

    kept = (output / "model.safetensors").read_bytes()
    failed = site.cli("run", site.write_spec(metadata={"verify": {"fail": "missed"}}), "--output", output)
    assert (failed.returncode, "[missed]" in failed.stdout, "stand-in verify" in failed.stderr) == (1, True, True)
    assert (output / "model.safetensors").read_bytes() == kept != weights_of(job["id"])


def test_run_refuses_before_any_work_and_still_prints_json(site):
    attempts = {
        "output_exists": site.cli("run", site.write_spec(), "--json", "--output", site.model),
        "unauthorized": site.cli("run", site.write_spec(), "--json", QUANTKILN_API_KEY="qk_wrong"),
        "path_not_allowed": site.cli("run", site.write_spec(model="/elsewhere"), "--json"),
    }
    for code, done in attempts.items():
        assert (done.returncode, json.loads(done.stdout)["error"]["code"]) == (1, code)
        assert "Traceback" not in done.stderr


def test_a_download_resumes_when_cut_and_is_refused_when_damaged(site, tmp_path):
    job = site.wait(site.submit(verify=None, metadata={"quantize": {"size": 500_000}}))
    with faulty_link(site.url) as link, closing(Client(link.url, site.key, trust_env=False)) as client:
        client.call("GET", f"/v1/jobs/{job['id']}")
        link.damage_downloads = 1
        with pytest.raises(QuantkilnError, match="sha256"):
            client.download(job["artifact"], tmp_path)
        assert not list(tmp_path.glob("model.safetensors*"))
        link.cut_downloads = 2
        client.download(job["artifact"], tmp_path)
    assert (link.cut_downloads, (tmp_path / "model.safetensors").read_bytes()) == (0, weights_of(job["id"], 500_000))


def test_up_replaces_a_dead_worker_and_takes_its_workers_with_it(bare):
    up = bare.up()
    assert sorted(worker["pool"] for worker in bare.client.get("/v1/workers").json()["data"]) == ["quantize", "verify"]
    psutil.Process(up.pid).children()[0].kill()
    wait_for(lambda: len(bare.client.get("/v1/workers").json()["data"]) == 3, "a new worker")
    up.kill()
    wait_for(lambda: not bare.strays(), "the workers to stop")


def test_a_port_in_use_is_named(bare):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = bare.cli("up", "--port", taken.getsockname()[1])
    assert (done.returncode, "[port_unavailable]" in done.stderr) == (1, True)


def test_interrupting_an_embedded_run_cancels_its_job_and_leaves_no_process(bare):
    spec = bare.write_spec(model=str(tiny_model("llama")), verify=None)
    run = bare.spawn("app.cli", "run", spec, QUANTKILN_LOCAL_ROOTS="")
    wait_for(lambda: "done   fetch" in bare.output_of(run) or run.poll() is not None, "the first step", 300)
    run.send_signal(signal.SIGINT)
    assert (run.wait(), bare.strays()) == (1, [])
    assert "cancelled, not verified" in bare.output_of(run)


def test_a_shared_database_is_migrated_only_on_request(bare, postgres):
    with postgres.database() as url:
        bare.environment["QUANTKILN_DATABASE_URL"] = url
        done = bare.cli("api", "--port", 0)
        assert (done.returncode, "quantkiln migrate" in done.stderr) == (1, True)
        assert bare.cli("migrate").returncode == 0
        with bare.database() as database:
            assert is_current(database)
