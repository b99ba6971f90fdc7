"""docker-compose.yml and the Dockerfiles. No image is built."""

import hashlib
import json
import re
import secrets
import tomllib

import httpx
import pytest

from tests.support.compose import Stack, compose_config, image_of, services_of
from tests.support.deployment import FINAL, REPOSITORY
from tests.support.servers import wait_for
from tests.support.tiny_models import copy_of, tiny_model

pytestmark = pytest.mark.slow

PASSWORDS = {"POSTGRES_PASSWORD": secrets.token_hex(24), "REDIS_PASSWORD": secrets.token_hex(24)}
OWN = ("migrate", "api", "quantize", "verify")


@pytest.fixture(scope="module")
def services():
    return services_of(compose_config(**PASSWORDS, HF_TOKEN="hf_read", QUANTKILN_PUBLISH_TOKEN="hf_write"))


@pytest.mark.parametrize("missing", PASSWORDS)
def test_there_is_no_default_secret(missing):
    result = compose_config(**{name: value for name, value in PASSWORDS.items() if name != missing})
    assert result.returncode != 0
    assert f"required variable {missing} is missing" in result.stderr


def test_each_secret_reaches_only_the_services_that_need_it(services):
    def holders(secret):
        return {name for name, service in services.items() if secret in json.dumps(service["environment"])}

    assert holders(PASSWORDS["POSTGRES_PASSWORD"]) == {"postgres", *OWN}
    assert holders(PASSWORDS["REDIS_PASSWORD"]) == {"redis", "api", "quantize", "verify"}
    assert holders("hf_read") == {"api", "quantize", "verify"}
    assert holders("hf_write") == {"verify"}
    commands = json.dumps([[service["command"], service.get("healthcheck")] for service in services.values()])
    assert not any(password in commands for password in PASSWORDS.values())


def test_no_service_is_root_and_only_the_api_is_published(services):
    for name, service in services.items():
        user = service.get("user") or dict(image_of(service["build"]))["USER"]
        assert (user not in ("root", "0"), service["cap_drop"]) == (True, ["ALL"]), name
        assert ("healthcheck" in service) == (name != "migrate")
        assert [port["host_ip"] for port in service.get("ports", [])] == (["127.0.0.1"] if name == "api" else [])


def test_the_images_own_every_volume_that_they_write(services):
    for name in OWN:
        owned = next(rest for _, rest in image_of(services[name]["build"]) if "install -d -o quantkiln" in rest).split()
        volumes = [volume["target"] for volume in services[name].get("volumes", []) if not volume.get("read_only")]
        assert set(volumes) <= set(owned), name


def test_the_images_follow_the_projects_pins(services):
    version = re.search(r"VLLM_VERSION := (\S+)", (REPOSITORY / "Makefile").read_text())[1]
    assert ("ARG", f"VLLM_VERSION={version}") in image_of(services["verify"]["build"])
    for dockerfile in (REPOSITORY / "docker").glob("*.Dockerfile"):
        pins = set(re.findall(r"requirements/\w+\.txt", dockerfile.read_text()))
        assert pins
        assert [pin for pin in pins if not (REPOSITORY / pin).is_file()] == []


def test_the_build_context_holds_all_that_the_wheel_does_and_no_secret():
    rules = [line for line in (REPOSITORY / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {*wheel["packages"], *wheel["force-include"], *project["project"].get("license-files", [])}
    needed |= {project["project"]["readme"], "pyproject.toml", "requirements"}
    assert (rules[0], {rule[1:] for rule in rules if rule.startswith("!")}) == ("*", needed)


def test_workers_get_gpus_and_a_sandbox_as_the_overrides_say(services):
    changed = services_of(compose_config("docker/compose.cpu.yml", "docker/compose.sandbox.yml", **PASSWORDS))
    for pool in ("quantize", "verify"):
        assert services[pool]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
        assert "deploy" not in changed[pool]
    assert [name for name, s in services.items() if "seccomp=unconfined" in s["security_opt"]] == []
    assert [name for name, s in changed.items() if "seccomp=unconfined" in s["security_opt"]] == ["verify"]


def test_a_real_job_goes_through_the_services_own_commands(tmp_path):
    models = tmp_path / "models"
    copy_of(tiny_model("llama"), models / "llama")
    config = compose_config("docker/compose.cpu.yml", **PASSWORDS, QUANTKILN_MODELS_DIR=str(models))
    with Stack(services_of(config), tmp_path) as stack:
        assert [name for name in ("postgres", "redis", "api", "quantize", "verify") if stack.is_healthy(name)] == []
        for name in stack.services:
            stack.up(name)
        for name in ("api", "quantize", "verify"):
            stack.wait_until_healthy(name)
        assert "NOAUTH" in stack.run("redis", "sh", "-c", "unset REDISCLI_AUTH; redis-cli -p 6379 ping").stdout

        key = stack.run("api", "quantkiln", "keys", "create", "--role=write").stdout.strip()
        headers = {"Authorization": f"Bearer {key}", "Connection": "close"}
        with httpx.Client(base_url=stack.url, headers=headers, timeout=120, trust_env=False) as client:
            spec = {
                "model": str(models / "llama"),
                "calibration": {"samples": 8, "max_length": 128},
                "verify": {"samples": 4, "max_length": 64},
                "benchmark": None,
            }
            job_id = client.post("/v1/jobs", json=spec).raise_for_status().json()["id"]
            job = wait_for(lambda: (j := client.get(f"/v1/jobs/{job_id}").json())["status"] in FINAL and j, "it", 900)
            log = client.get(f"/v1/jobs/{job_id}/logs").text
            assert (job["status"], job["verdict"]) == ("succeeded", "verified"), f"{job['error']}\n{log[-3000:]}"
            for file in job["artifact"]["files"]:
                content = client.get(f"/v1/artifacts/{job['artifact']['id']}/files/{file['path']}").content
                assert hashlib.sha256(content).hexdigest() == file["sha256"]
            assert 'quantkiln_jobs{status="succeeded"} 1.0' in client.get("/metrics").text

        stack.stop("redis")
        assert not stack.is_healthy("api")
        assert [stack.stop(name) for name in ("quantize", "verify", "api")] == [0, 0, 0]

    for name in ("api", "quantize", "verify"):
        lines = [json.loads(line) for line in stack.log(name).splitlines()]
        assert job_id in [line.get("job_id") for line in lines], name
    everything = json.dumps(job) + log + "".join(stack.log(name) for name in stack.services)
    assert [secret for secret in (key, *PASSWORDS.values()) if secret in everything] == []
