"""`quantkiln jobs`, against a real server whose workers the test plays."""

import json
import socket
import threading

import pytest
import uvicorn

from app.cli.main import main
from app.core.manifest import sha256_of
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def jobs(kiln, monkeypatch, capsys, tmp_path):
    """`jobs("list")` gives the exit status, standard output and standard error."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["quantkiln", "jobs", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    server = uvicorn.Server(uvicorn.Config(kiln.app, lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("QUANTKILN_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("QUANTKILN_API_KEY", kiln.keys["write"])
        monkeypatch.chdir(tmp_path)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        wait_for(lambda: server.started, "the server")
        yield run
        server.should_exit = True
        thread.join()


def test_list_filters_and_pages(kiln, jobs, monkeypatch):
    assert jobs("list") == (0, "", "There is no job yet. `quantkiln run` submits one.\n")
    done = kiln.finished_job(metadata={"team": "Search"})["id"]
    newest_first = [done, *(kiln.submit() for _ in range(3))][::-1]
    monkeypatch.setattr("app.cli.jobs._PAGE", 2)

    def listed(*options):
        page = json.loads(jobs("list", "--json", *options)[1])
        return [job["id"] for job in page["data"]], page["has_more"]

    assert listed() == (newest_first, False)
    assert listed("--limit", 3) == (newest_first[:3], True)
    assert listed("--status", "succeeded") == listed("--search", "search") == ([done], False)
    rows = [line.split() for line in jobs("list")[1].splitlines()[1:]]
    assert [(row[0], row[-1]) for row in rows] == [(job_id, str(kiln.model)) for job_id in newest_first]
    assert rows[-1][1:4] == ["succeeded", "verified", "gptq"]


def test_show_cancel_and_retry(kiln, jobs):
    job_id = kiln.submit()
    status, shown, _ = jobs("show", job_id)
    assert status == 0
    assert f"{job_id} queued" in shown
    assert kiln.job(job_id)["waiting"]["message"] in shown
    assert "job_not_finished" in jobs("retry", job_id)[2]

    assert jobs("cancel", job_id) == (0, "", f"{job_id} is cancelled.\n")
    assert json.loads(jobs("show", job_id, "--json")[1]) == kiln.job(job_id)
    assert jobs("follow", job_id)[0] == 1
    assert kiln.job(jobs("retry", job_id)[1].strip())["retry_of"] == job_id


def test_follow_waits_for_the_end_and_exits_by_it(kiln, jobs, monkeypatch):
    stages = [("quantize",), ("verify", "quality_gate_failed"), ("verify",)]
    clock = type("Clock", (), {"monotonic": lambda: 0, "sleep": lambda _: kiln.work(*stages.pop(0))})
    monkeypatch.setattr("app.cli.follow.time", clock)  # The workers act whenever the command waits.
    job_id = kiln.submit()
    status, printed, _ = jobs("follow", job_id, "--json")
    assert (status, json.loads(printed)["error"]["code"]) == (1, "quality_gate_failed")
    status, printed, _ = jobs("retry", job_id, "--follow")
    assert (status, stages) == (0, [])
    assert "succeeded, verified" in printed


def test_logs(kiln, jobs):
    from app.db.models import StageRun
    from app.services.events import append_log

    job_id = kiln.submit()
    lease = kiln.claim(kiln.add_worker("quantize"))
    with kiln.service.db.write() as session:
        append_log(session, session.get_one(StageRun, lease.run_id), "[bold]Layer 1\n")
    assert jobs("logs", job_id) == (0, "[bold]Layer 1\n", "")
    assert jobs("cancel", job_id)[2] == f"{job_id} is being cancelled.\n"


def test_download_checks_every_file_and_mends_a_damaged_one(kiln, jobs, tmp_path):
    job = kiln.finished_job()
    folder = tmp_path / "out" / job["id"]
    for _ in range(2):
        status, printed, _ = jobs("download", job["id"])
        assert status == 0
        assert f"vllm serve {folder}" in printed
        assert all(sha256_of(folder / file["path"]) == file["sha256"] for file in job["artifact"]["files"])
        (folder / "model.safetensors").write_bytes(b"damaged")


def test_download_replaces_nothing_that_it_should_not(kiln, jobs, tmp_path):
    good = kiln.finished_job()["id"]
    failed = kiln.submit()
    kiln.work("quantize")
    assert "job_not_finished" in jobs("download", failed)[2]
    kiln.work("verify", error="quality_gate_failed")
    assert "output_exists" in jobs("download", good, "-o", kiln.model)[2]
    assert jobs("download", good, "-o", "served")[0] == 0
    assert "output_exists" in jobs("download", failed, "-o", "served")[2]
    status, _, warning = jobs("download", failed, "-o", "inspected")
    assert status == 0
    assert "not_verified" in warning

    kiln.client.delete(f"/v1/artifacts/{kiln.job(good)['artifact']['id']}")
    assert "artifact_not_found" in jobs("download", good)[2]


def test_errors_are_one_json_value_too(kiln, jobs, monkeypatch):
    def code(*arguments):
        status, printed, _ = jobs(*arguments, "--json")
        assert status == 1
        return json.loads(printed)["error"]["code"]

    assert {code(command, name) for command in ("show", "follow") for name in ("job_0", "", "..")} == {"job_not_found"}
    monkeypatch.setenv("QUANTKILN_API_KEY", kiln.keys["read"])
    assert code("cancel", kiln.submit()) == "forbidden"
    monkeypatch.delenv("QUANTKILN_URL")
    assert code("list") == "no_server"
