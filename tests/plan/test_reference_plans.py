"""The files under examples/, planned on full-size folders, against the figures that their authors published."""

import pytest
import yaml

from tests.support.shapes import full_size_model
from tests.support.steps import ROOT, plan_of


def plan_example(name, shapes, folder):
    spec = yaml.safe_load((ROOT / "examples" / name).read_text())
    plan = plan_of(spec | {"model": full_size_model(shapes, folder)})
    assert plan.problems == []
    return plan


def groups(plan, quantized):
    return {group.name: group.modules for group in plan.modules.groups if group.quantized is quantized}


def test_mlp_only_vision_model(tmp_path):
    plan = plan_example("omnicoder-9b-gptq-mlp.yaml", "qwen3.5-9b", tmp_path)
    assert groups(plan, quantized=True) == {"mlp": 96}
    assert {"attention", "vision", "lm_head", "embeddings", "deltanet_gates"} <= groups(plan, quantized=False).keys()
    assert plan.estimate.output_bytes == 11_668_863_456
    assert plan.output.prefixes == ["lm_head.*", "model.language_model.*", "model.visual.*"]
    assert plan.tensor_parallel_sizes == [1, 2, 4, 8, 16]
    # Only 8 of the 32 layers keep keys and values; the other 24 keep a float32 state.
    assert plan.serving.kv_cache_bytes == 8 * 2 * 4 * 256 * 2 * 81_920 + 24 * 32 * 128 * 128 * 4


def test_text_only_model_in_the_full_wrapper(tmp_path):
    plan = plan_example("qwen3.6-27b-gptq-full-wrapper.yaml", "qwen3.6-27b", tmp_path)
    assert groups(plan, quantized=True) == {"mlp": 64 * 3, "attention": 48 * 3 + 16 * 4}
    assert plan.output.prefixes == ["lm_head.*", "model.language_model.*", "model.visual.*", "mtp.*"]
    assert not plan.output.language_model_only


def test_mixture_of_experts(tmp_path):
    plan = plan_example("bls-mini-code-nvfp4.yaml", "cohere2-moe-30b", tmp_path)
    assert plan.modules.quantized == 18_631
    assert groups(plan, quantized=True)["experts"] == 18_432
    assert groups(plan, quantized=False)["routers"] == 48
    assert plan.estimate.output_bytes == pytest.approx(17.97e9, rel=0.01)
    assert plan.tensor_parallel_sizes == [1, 2, 4]
    assert {fit.memory_gib: fit.cards for fit in plan.serving.cards}[16] == 2
