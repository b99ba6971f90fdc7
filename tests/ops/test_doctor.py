"""`quantkiln doctor`."""

import json
import os
import socket

import pytest

from app.services.doctor import check_service
from app.settings import Settings
from tests.support.deployment import Deployment
from tests.support.hub_server import Hub, running_hub
from tests.support.kiln import open_kiln

TOKEN = "hf_the_right_token"
PASSWORD = "hunter2-hunter2"


class HubWithAccounts(Hub):
    def answer(self, method, path, query, headers, body):
        assert path == "/api/whoami-v2"
        return (200 if headers.get("Authorization") == f"Bearer {TOKEN}" else 401), {}, {}


@pytest.fixture(scope="module")
def hub():
    with running_hub(HubWithAccounts) as hub:
        yield hub


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def statuses(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    return lambda settings: {check.name: check.status for check in check_service(settings, is_api=True)}


@pytest.fixture
def site(tmp_path, hub):
    with Deployment(tmp_path, **hub.environment(tmp_path / "hf"), HF_TOKEN=TOKEN) as site:
        yield site


def examine(site, *options, **variables):
    result = site.cli("doctor", "--json", *options, **variables)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["passed"] else 1)
    assert all(check["hint"] for check in report["checks"] if check["status"] != "ok")
    assert PASSWORD not in result.stdout + result.stderr
    return {check["name"]: check for check in report["checks"]}


def failed(checks):
    return {name for name, check in checks.items() if check["status"] == "failed"}


def test_a_sound_service_passes_and_is_left_as_it_was(tmp_path, database_url, statuses):
    with open_kiln(tmp_path, database_url=database_url, hf_token=TOKEN) as kiln:
        assert statuses(kiln.settings)["workers"] == "warning"
        kiln.add_worker("quantize")
        kiln.add_worker("verify")
        found = statuses(kiln.settings)
    assert found.pop("home") != "failed"  # A warning on a full disk.
    assert found == dict.fromkeys(("database", "broker", "storage", "hub", "local_roots", "keys", "workers"), "ok")
    assert [path for path in (tmp_path / "home" / "store").rglob("*") if path.is_file()] == []


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("home", {"home": "{}/file/home"}),
        ("database", {"database_url": "sqlite:///{}/file"}),
        ("database", {"database_url": "mysql://"}),
        ("broker", {"broker_url": "amqp://"}),
        ("storage", {"storage_url": "{}/file/store"}),
        ("local_roots", {"local_roots": "{}/missing"}),
        ("hub", {"hf_token": "hf_a_wrong_token"}),
    ],
)
def test_each_fault_fails_its_own_check(tmp_path, statuses, name, fields):
    (tmp_path / "file").write_text("Neither a folder nor a database. " * 10)
    settings = Settings(
        **{"home": tmp_path / "home", "hf_token": None} | {k: v.format(tmp_path) for k, v in fields.items()}
    )
    assert [check for check, status in statuses(settings).items() if status == "failed"] == [name]


@pytest.mark.slow
def test_a_new_machine_passes_with_warnings(site):
    checks = examine(site, QUANTKILN_DATABSE_URL="x", CUDA_VISIBLE_DEVICES="", QUANTKILN_BWRAP=site.folder / "none")
    assert failed(checks) == set()
    assert {checks[name]["status"] for name in ("settings", "database", "gpus", "vllm", "sandbox")} == {"warning"}
    assert "QUANTKILN_DATABASE_URL" in checks["settings"]["hint"]
    assert "llmcompressor" in checks["quantize_packages"]["message"]


@pytest.mark.slow
def test_broken_parts_fail_without_telling_a_password(site, closed_port):
    tools = site.folder / "tools"
    tools.mkdir()
    (tools / "nvidia-smi").write_text("#!/bin/sh\necho 0, GPU-0, Card, 81559, 9.0\n")
    (tools / "nvidia-smi").chmod(0o755)
    (tools / "torch.py").write_text("raise RuntimeError('The NVIDIA driver on your system is too old')")
    checks = examine(
        site,
        "--part=verify",
        QUANTKILN_DATABASE_URL=f"postgresql://kiln:{PASSWORD}@127.0.0.1:{closed_port}/kiln",
        QUANTKILN_BROKER_URL=f"redis://:{PASSWORD}@127.0.0.1:{closed_port}/0",
        QUANTKILN_STORAGE_URL=f"s3://kiln:{PASSWORD}@bucket",
        QUANTKILN_VLLM=tools / "missing",
        CUDA_VISIBLE_DEVICES="0",
        PATH=f"{tools}:{os.environ['PATH']}",
        PYTHONPATH=f"{tools}:{site.environment['PYTHONPATH']}",
    )
    assert failed(checks) == {"database", "broker", "storage", "vllm", "gpus"}
    assert "too old" in checks["gpus"]["message"]
    assert failed(examine(site, QUANTKILN_KEEP_ARTIFACTS_DAYS=0)) == {"settings"}


@pytest.mark.slow
def test_a_client_checks_its_server_and_key(site):
    site.start_api()
    checks = examine(site, QUANTKILN_URL=site.url, QUANTKILN_API_KEY=site.key)
    assert (list(checks), checks["server"]["status"]) == (["settings", "server"], "warning")
    shown = site.cli("doctor", QUANTKILN_URL=site.url, QUANTKILN_API_KEY="qk_wrong")
    assert (shown.returncode, "unknown or revoked" in shown.stdout) == (1, True)
