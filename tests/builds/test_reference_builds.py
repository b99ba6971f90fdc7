"""The files under examples/, on small random models of the true architectures, into real vLLM."""

import json

import pytest
import yaml

from tests.support.steps import ROOT, SMALL_JOB, tensor_bytes
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.slow


def example(name, model, **changes):
    """The example's recipe and format. Only what depends on the model's size, a GPU or the network is replaced."""
    spec = yaml.safe_load((ROOT / "examples" / name).read_text())
    serve = {"dtype": spec["serve"].get("dtype", "auto"), "max_model_len": 512}
    return spec | SMALL_JOB | {"model": str(model), "serve": serve, "evaluate": None} | changes


def assert_only_these_changed(source, checkpoint, changed):
    before, after = tensor_bytes(source), tensor_bytes(checkpoint)
    kept = {name: data for name, data in before.items() if not changed(name)}
    assert {name: data for name, data in after.items() if not changed(name)} == kept
    assert not [name for name in before if changed(name) and name in after]


def test_vision_model_with_only_its_mlps_quantized(build):
    source = tiny_model("qwen3_5")
    done = build(example("omnicoder-9b-gptq-mlp.yaml", source))

    assert done.job["reports"]["quantization"]["backend"] == "gptqmodel"
    assert_only_these_changed(source, done.checkpoint, lambda name: "language_model" in name and ".mlp." in name)
    for name in ("preprocessor_config.json", "video_preprocessor_config.json", "tokenizer.json", "LICENSE"):
        assert (done.checkpoint / name).read_bytes() == (source / name).read_bytes()
    assert done.probes["image"] == "passed"
    assert done.verification["dtype"] == "float16"


@pytest.mark.parametrize(
    ("model_type", "wrapper", "has_vision"),
    [
        ("qwen3_5_text", None, False),
        ("qwen3_5", None, True),
        ("qwen3_5_moe_text", "qwen3_5_moe", True),
        ("qwen3_5_moe_text", None, False),
        ("qwen3_5_moe", None, True),
    ],
)
def test_language_model_in_the_full_wrapper(build, model_type, wrapper, has_vision):
    source = tiny_model(model_type, fused_experts=model_type == "qwen3_5_moe")
    lender = tiny_model(wrapper) if wrapper else source
    done = build(example("qwen3.6-27b-gptq-full-wrapper.yaml", source, wrapper_from=wrapper and str(lender)))

    assert done.job["plan"]["method"]["qep"]
    config, saved = json.loads((done.checkpoint / "config.json").read_text()), tensor_bytes(done.checkpoint)
    assert config["model_type"] == model_type.removesuffix("_text")
    assert "model.language_model.layers.0.linear_attn.in_proj_qkv.qweight" in saved
    extras = {name: data for name, data in saved.items() if not name.startswith(("model.language_model.", "lm_head."))}
    assert extras == {name: data for name, data in tensor_bytes(lender).items() if "visual." in name or "mtp." in name}
    assert bool(extras) == has_vision
    if has_vision:  # A lent tower answers, but the text-only original gives nothing to compare with.
        assert done.probes["image"] == ("inconclusive" if wrapper else "passed")
    for text in (done.job["serve_command"], (done.checkpoint / "README.md").read_text()):
        assert ("--language-model-only" in text) != has_vision


def test_mixture_of_experts_in_nvfp4(build):
    source = tiny_model("cohere2_moe")
    done = build(example("bls-mini-code-nvfp4.yaml", source))

    saved = tensor_bytes(done.checkpoint)
    assert sum(".experts." in name and name.endswith(".input_global_scale") for name in saved) == 2 * 8 * 3
    assert_only_these_changed(source, done.checkpoint, lambda name: "_proj." in name)
    assert "model.layers.1.mlp.gate.weight" in saved
    assert "weights only" in done.verification["verified"]

    fused = build(example("bls-mini-code-nvfp4.yaml", tiny_model("cohere2_moe", fused_experts=True), verify=None))
    assert tensor_bytes(fused.checkpoint) == saved
