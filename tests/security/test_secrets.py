"""Secrets reach no log, reply, card or child that has no need of them."""

import json
import logging
import sys

import pytest

from app.core.hardware import Stage
from app.core.redaction import redact
from app.core.spec import parse_spec
from app.services.logs import JsonFormatter, TextFormatter
from app.services.secrets import known_secrets
from app.settings import Settings
from tests.support.deployment import Deployment
from tests.support.kiln import open_kiln
from tests.support.servers import wait_for
from workers.runtime.machine import find_gpus
from workers.steps.catalog import steps_of
from workers.steps.verify.process import VllmProcess

KEY = "qk_" + "5" * 64


@pytest.mark.parametrize("formatter", [TextFormatter, JsonFormatter])
def test_no_log_line_holds_a_secret(monkeypatch, formatter):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", 'canary"aws\\secret')
    monkeypatch.setenv("PGPASSWORD", "canary-from-libpq")
    settings = Settings(
        hf_token="hf_canary",
        publish_token="hf_canary_write",
        database_url="postgresql://kiln:canary%2Fdatabase@db/kiln",
        broker_url="redis://:canary@redis/0",
    )
    words = f'hf_canary_write hf_canary canary/database {settings.broker} canary"aws\\secret canary-from-libpq {KEY}'
    try:
        raise RuntimeError(words)
    except RuntimeError:
        record = logging.LogRecord("app", logging.ERROR, "", 0, "Met %s", (words,), sys.exc_info())
    record.job_id, record.path = "job_1", f"/v1/jobs/{KEY}"
    line = formatter(known_secrets(settings)).format(record)
    assert [word for word in ("canary", "_write", KEY) if word in line] == []
    assert "redis://:[redacted]@redis/0" in line
    if formatter is JsonFormatter:
        fields = json.loads(line)
        assert ("\n" in line, fields["level"], fields["job_id"]) == (False, "error", "job_1")
        assert "RuntimeError" in fields["exception"]


def test_ordinary_text_is_left_alone():
    secrets = known_secrets(Settings(database_url="postgresql://postgres:postgres@db/postgres"))
    text = json.dumps({"a": "postgres is at http://db:5432", "b": "acme/model@main", "c": "https://host:1/a@b"})
    assert redact(text, secrets) == text


def test_a_request_is_logged_with_its_keys_id_and_its_job(kiln, caplog):
    job_id = kiln.submit()
    with caplog.at_level(logging.INFO, "app.api.access"):
        caplog.clear()
        kiln.job(job_id)
        kiln.client.post(f"/v1/jobs/{job_id}/cancel?token=canary")
    [line] = [JsonFormatter([]).format(record) for record in caplog.records if record.name == "app.api.access"]
    fields = json.loads(line)
    assert (fields["job_id"], fields["status"], fields["key_id"][:4]) == (job_id, 200, "key_")
    assert ("canary" in line, kiln.keys["admin"] in line) == (False, False)


def test_a_webhooks_secret_is_shown_once(tmp_path):
    with open_kiln(tmp_path, webhook_allowed_networks="127.0.0.1/32") as kiln:
        bodies = {
            "triggers": {"kind": "generic", "spec": kiln.spec()},
            "webhook-endpoints": {"url": "http://127.0.0.1"},
        }
        for kind, body in bodies.items():
            created = kiln.client.post(f"/v1/{kind}", json=body).json()
            path = f"/v1/{kind}/{created['id']}"
            replies = [
                kiln.client.get(f"/v1/{kind}"),
                kiln.client.get(path),
                kiln.client.patch(path, json={"name": "x"}),
            ]
            assert {(reply.status_code, created["secret"] in reply.text) for reply in replies} == {(200, False)}


@pytest.mark.parametrize(
    ("dataset", "streams"), [("builtin:python", False), ("/data.txt", False), ("ds_1", False), ("ds_team/text", True)]
)
def test_tokens_go_only_to_the_steps_that_call_the_hub(dataset, streams):
    spec = parse_spec({"model": "a/b", "calibration": {"dataset": dataset}, "publish": {"repo": "a/c"}})
    given = {step.name: step.secrets for stage in Stage for step in steps_of(stage, spec) if step.secrets}
    expected = {"fetch": ("HF_TOKEN",), "publish": ("QUANTKILN_PUBLISH_TOKEN",)}
    assert given == expected | ({"tokenize": ("HF_TOKEN",)} if streams else {})


def test_vllms_key_stays_out_of_the_jobs_log(tmp_path, capsys):
    process = VllmProcess(["sh", "-c", 'echo "api_key: $VLLM_API_KEY"'], {"VLLM_API_KEY": "canary"}, tmp_path)
    process.wait(60)
    process.stop()
    assert (process.lines, capsys.readouterr().out) == (["api_key: [redacted]"], "api_key: [redacted]\n")


def test_nvidia_smi_is_told_no_secret(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\necho "0, GPU-0, Card$HF_TOKEN$PGPASSWORD, 1000, 9.0"\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    for name, value in {
        "PATH": tmp_path,
        "HF_TOKEN": "canary",
        "PGPASSWORD": "canary",
        "CUDA_VISIBLE_DEVICES": 0,
    }.items():
        monkeypatch.setenv(name, str(value))
    assert [gpu.name for gpu in find_gpus()] == ["Card"]


@pytest.mark.slow
def test_no_secret_leaks_from_a_production_service_at_debug_level(tmp_path, postgres, redis, s3):
    secrets = {name: f"canary-{name.lower()}" for name in ("HF_TOKEN", "QUANTKILN_PUBLISH_TOKEN", "DATABASE", "BROKER")}
    with redis.client() as client:
        client.execute_command("ACL", "SETUSER", "kiln", "on", f">{secrets['BROKER']}", "~*", "&*", "+@all")
    (traces := tmp_path / "traces").mkdir()
    with (
        postgres.database() as url,
        Deployment(
            tmp_path,
            HF_TOKEN=secrets["HF_TOKEN"],
            QUANTKILN_PUBLISH_TOKEN=secrets["QUANTKILN_PUBLISH_TOKEN"],
            QUANTKILN_DATABASE_URL=url.replace("kiln@", f"kiln:{secrets['DATABASE']}@"),
            QUANTKILN_BROKER_URL=redis.url.replace("//", f"//kiln:{secrets['BROKER']}@"),
            QUANTKILN_STORAGE_URL=s3.new_url(),
            QUANTKILN_LOG_LEVEL="debug",
            QUANTKILN_LOG_FORMAT="json",
            **s3.environment,
        ) as site,
    ):
        assert site.cli("migrate").returncode == 0
        site.start_api()
        for pool in ("quantize", "verify"):
            site.start_worker(pool, wait=False, QUANTKILN_API_KEY=site.key)
        orders = {
            "fetch": {"print": "Using $HF_TOKEN"},
            "quantize": {"trace": str(traces)},
            "verify": {"trace": str(traces)},
        }
        passed = site.wait(site.submit(metadata={"steps": ["fetch", "quantize", "audit"], **orders}))
        crashed = site.wait(site.submit(metadata={"steps": ["fetch"], "fetch": {"print": "$HF_TOKEN", "exit": 1}}))
        assert (passed["status"], crashed["error"]["message"][-10:]) == ("succeeded", "[redacted]")

        paths = ["/v1/jobs", "/v1/workers", "/metrics", "/readyz", f"/v1/jobs/{passed['id']}/card"]
        paths += [f"/v1/jobs/{job['id']}/{part}" for job in (passed, crashed) for part in ("events", "logs")]
        paths += [f"/v1/artifacts/{passed['artifact']['id']}/archive"]
        seen = {path: site.client.get(path).raise_for_status().text for path in paths}
        site.client.get(f"/v1/jobs/{site.key}")
        with redis.client() as client:  # A refused password is the error most likely to quote it.
            client.execute_command("ACL", "DELUSER", "kiln")
        seen["unready"] = wait_for(lambda: (reply := site.client.get("/readyz")).is_error and reply.text, "a refusal")
    seen |= {path.name: path.read_text() for path in (*traces.iterdir(), *site.processes.values())}
    assert len(list(traces.iterdir())) == 2
    wanted = [*secrets.values(), s3.environment["AWS_SECRET_ACCESS_KEY"], site.key]
    assert [(place, secret) for place, text in seen.items() for secret in wanted if secret in text] == []
    assert all(json.loads(line)["message"] for log in site.processes.values() for line in log.read_text().splitlines())
