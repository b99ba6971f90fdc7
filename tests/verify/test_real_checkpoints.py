"""Real quantizers' output, sound and then spoiled, through the real engines."""

import dataclasses
import re

import pytest

from app.core.protocol import Workspace
from tests.support.steps import SMALL_JOB, Build
from tests.support.tiny_models import copy_of, tiny_model
from tests.support.vllm_cpu import vllm_command
from workers.steps.catalog import VERIFY

pytestmark = pytest.mark.slow


def built(folder, model_type, **spec):
    return Build.of(SMALL_JOB | {"model": str(tiny_model(model_type))} | spec, folder).run_stage()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return built(tmp_path_factory.mktemp("llama"), "llama", benchmark={"concurrency": [1, 2], "output_tokens": [8]})


def spoiled(build, folder, rename):
    """A copy whose tensors have other names. `rename` gives None to drop one."""
    from safetensors.torch import load_file, save_file

    copy = dataclasses.replace(build, workspace=Workspace(copy_of(build.workspace.root, folder / "copy")), reports={})
    weights = copy.workspace.checkpoint / "model.safetensors"
    tensors = {rename(name): value.clone() for name, value in load_file(weights).items() if rename(name)}
    save_file(tensors, weights, metadata={"format": "pt"})
    return copy


def swap_keys_and_values(name):
    return re.sub("[kv]_proj", lambda found: {"k_proj": "v_proj", "v_proj": "k_proj"}[found[0]], name)


def drop_final_norm(name):
    return None if name == "model.norm.weight" else name


def test_without_vllm_gptq_is_checked_in_transformers_and_says_so(llama):
    reports = llama.run(VERIFY).reports
    verification, benchmark = reports["verification"], reports["benchmark"]
    assert (verification["engine"], verification["passed"], verification["verified"]) == ("transformers", True, "W4A16")
    assert 0.6 < verification["top1_agreement"] < 1
    assert verification["tokens_per_second"] > 0
    assert "were not tested" in verification["notes"][0]
    assert (benchmark["engine"], [row["concurrency"] for row in benchmark["rows"]]) == ("transformers", [1, 2])
    assert "vLLM's speed" in benchmark["not_measured"][0]


@pytest.mark.parametrize(
    ("model_type", "spec", "verified"),
    [("cohere2_moe", {"method": "nvfp4"}, "weights only"), ("granitemoe", {"method": {"bits": 8}}, "W8A16")],
)
def test_without_vllm_quantized_experts_reload_faithfully(tmp_path, model_type, spec, verified):
    report = built(tmp_path, model_type, **spec).run(VERIFY).reports["verification"]
    assert (report["passed"], report["verified"]) == (True, verified)
    assert report["top1_agreement"] > 0.55


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_a_checkpoint_that_boots_but_is_wrong_fails_the_gate(llama, tmp_path, engine):
    vllm = vllm_command() if engine == "vllm" else None
    result = spoiled(llama, tmp_path, swap_keys_and_values).try_step(VERIFY, vllm=vllm)
    report = result.reports["verification"]
    assert (result.error.code, report["passed"], report["engine"]) == ("quality_gate_failed", False, engine)
    assert f"{report['top1_agreement']:.1%}" in result.error.message
    assert "benchmark" not in result.reports


@pytest.mark.parametrize(("engine", "code"), [("vllm", "vllm_weights_missing"), ("transformers", "weights_not_loaded")])
def test_a_missing_weight_is_named_rather_than_left_uninitialized(llama, tmp_path, engine, code):
    vllm = vllm_command() if engine == "vllm" else None
    error = spoiled(llama, tmp_path, drop_final_norm).try_step(VERIFY, vllm=vllm).error
    assert error.code == code
    assert "model.norm.weight" in error.message
