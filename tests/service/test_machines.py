"""What workers meet on their own machine: cards, vLLM, a full disk, and a real quantization that is killed."""

import pytest

from app.core.errors import QuantkilnError
from app.settings import Settings
from tests.support.bubblewrap import bwrap_path, use_sandbox
from tests.support.deployment import Deployment
from tests.support.servers import wait_for
from tests.support.tiny_models import tiny_model
from workers.runtime.machine import find_gpus
from workers.runtime.vllm import find_vllm, vllm_versions

CARDS = "0, GPU-aaaa, NVIDIA H100 80GB HBM3, 81559, 9.0\n1, GPU-bbbb, NVIDIA GB10, [N/A], 12.1"


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def two_cards(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(program(tmp_path / "bin" / "nvidia-smi", f"echo '{CARDS}'").parent), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def site(tmp_path):
    with Deployment(tmp_path, QUANTKILN_LEASE_SECONDS=10) as site:
        site.start_api()
        yield site


def test_cards_come_from_nvidia_smi_and_cuda_visible_devices(two_cards, monkeypatch):
    h100, spark = find_gpus()
    assert (h100.memory_bytes, h100.unified_memory, spark.unified_memory) == (81559 * 2**20, False, True)
    for visible, expected in {"1": [spark], "GPU-aa": [h100], "1, 0": [h100, spark], "": [], "-1": []}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert find_gpus() == expected
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(QuantkilnError, match="CUDA_VISIBLE_DEVICES"):
        find_gpus()


def test_vllms_version_is_read_from_its_environment_without_running_it(tmp_path):
    vllm = program(tmp_path / "env" / "bin" / "vllm", "exit 1")
    for name, version in (("vllm", "0.35.0"), ("transformers", "5.21.0")):
        folder = tmp_path / "env/lib/python3.12/site-packages" / f"{name}-{version}.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    settings = Settings(home=tmp_path, vllm=str(vllm))
    assert vllm_versions(find_vllm(settings), settings) == {"vllm": "0.35.0", "vllm:transformers": "5.21.0"}


def test_a_wrapper_script_is_asked_once(tmp_path):
    vllm = program(tmp_path / "a b" / "vllm", f"echo >> {tmp_path}/calls; echo 'INFO 12-25 found CUDA'; echo 0.26.0")
    settings = Settings(home=tmp_path, vllm=f"'{vllm}' --flag")
    assert find_vllm(settings) == [str(vllm), "--flag"]
    assert [vllm_versions(find_vllm(settings), settings) for _ in range(2)] == [{"vllm": "0.26.0"}] * 2
    assert (tmp_path / "calls").read_text() == "\n"


def test_vllm_can_be_turned_off_but_not_misnamed():
    assert find_vllm(Settings(vllm="none")) is None
    with pytest.raises(QuantkilnError, match="QUANTKILN_VLLM"):
        find_vllm(Settings(vllm="/no/such/vllm"))


@pytest.mark.slow
def test_two_stages_never_share_a_card(two_cards, site, new_gate):
    for worker in [site.start_worker(pool, wait=False) for pool in ("quantize", "quantize", "verify")]:
        site.wait_for_worker(worker)
    verifying, narrow, wide = new_gate(), new_gate(), new_gate()

    def cards_of(gate):
        return gate.wait()["environment"]["CUDA_VISIBLE_DEVICES"]

    site.submit(metadata={"verify": verifying.orders()})
    first = cards_of(verifying)
    site.submit(verify=None, metadata={"quantize": narrow.orders()})
    assert {first, cards_of(narrow)} == {"0", "1"}

    job_id = site.submit(verify=None, gpus=2, metadata={"quantize": wide.orders()})
    verifying.open()
    wait_for(
        lambda: sum(worker["status"] == "busy" for worker in site.client.get("/v1/workers").json()["data"]) == 1, "one"
    )
    assert (site.job(job_id)["waiting"]["code"], wide.arrivals()) == ("gpus_busy", [])
    narrow.open()
    assert sorted(cards_of(wide).split(",")) == ["0", "1"]


@pytest.mark.slow
def test_a_full_disk_fails_the_job_by_name_and_the_next_job_runs(site, monkeypatch):
    use_sandbox(monkeypatch)
    small_disk = [bwrap_path(), "--die-with-parent", "--dev-bind", "/", "/"]
    for folder, mebibytes in (("scratch", 32), ("store", 8)):
        (site.home / folder).mkdir(exist_ok=True)
        small_disk += ["--size", str(mebibytes * 2**20), "--tmpfs", str(site.home / folder)]
    site.start_worker("quantize", under=small_disk)
    for size, step in ((64 * 2**20, "quantize"), (3000, None), (16 * 2**20, "upload")):
        job = site.wait(site.submit(verify=None, metadata={"quantize": {"size": size}}))
        outcome = (job["error"] and job["error"]["code"], job["stages"][0]["step"], job["artifact"] is None)
        assert outcome == (step and "disk_full", step, step is not None)


@pytest.mark.slow
def test_a_real_quantization_whose_worker_is_killed_is_finished_by_the_next(site):
    victim = site.start_worker("quantize", real_steps=True)
    job_id = site.submit(model=str(tiny_model("llama")), verify=None, calibration={"samples": 128, "max_length": 256})

    def quantizing():
        stage = site.job(job_id)["stages"][0]
        assert stage["status"] in ("queued", "running")
        return stage["step"] == "quantize" and stage["progress"]["total"]

    wait_for(quantizing, "the first layer", 600)
    victim.kill()
    wait_for(lambda: not site.strays(), "the quantizer to be ended")

    heir = site.start_worker("quantize", real_steps=True)
    job = site.wait(job_id, 900)
    assert (job["status"], job["stages"][0]["worker"], job["reports"]["audit"]["passed"]) == (
        "succeeded",
        heir.name,
        True,
    )
    assert not list((site.home / "scratch").glob("job_*"))
