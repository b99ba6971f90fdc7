import pytest

from app.core.model.anatomy import Role, dissect
from app.core.model.folder import read_folder
from tests.support.steps import SMALL_JOB, Build
from tests.support.tiny_models import tiny_model
from workers.steps.catalog import AUDIT, EXPORT, FETCH, QUANTIZE, TOKENIZE

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model_type", "spec"),
    [
        ("qwen3_5", {"modules": {"text_only": True, "preset": "mlp_only"}}),
        ("qwen3_5_text", {"method": "nvfp4"}),  # DeltaNet's fused inputs need one global scale.
        ("granitemoe", {"method": "nvfp4"}),
        ("mixtral", {"method": "nvfp4", "modules": {"ignore": ["layers.0"]}}),
        ("gemma3_text", {"method": "nvfp4"}),
        ("phi3", {"method": {"bits": 8}}),  # An unknown family.
    ],
)
def test_llmcompressor_quantizes_what_was_planned(built, model_type, spec):
    context = built(tiny_model(model_type), backend="llmcompressor", **spec)
    saved = read_folder(context.workspace.checkpoint)
    assert sum(name.endswith(".weight_packed") for name in saved.tensors) == context.plan.modules.quantized
    assert saved.tensor_bytes == context.plan.estimate.output_bytes


def test_gptqmodel_reports_the_experts_that_it_rounded(tmp_path):
    """One token, repeated, cannot reach every expert. GPTQModel patches transformers, so it gets a process."""
    import numpy as np

    source = tiny_model("qwen3_5_moe", fused_experts=True)
    build = Build.of(
        {**SMALL_JOB, "model": str(source), "backend": "gptqmodel", "modules": {"preset": "mlp_only"}}, tmp_path
    )
    build.run(FETCH, TOKENIZE)
    np.save(build.workspace.calibration_tokens, np.full((8, 128), 100))
    build.run(QUANTIZE, EXPORT).try_step(AUDIT)

    rounded = build.reports["quantization"]["rounded_to_nearest"]
    assert rounded
    assert all(name.startswith("model.language_model.layers.") and ".experts." in name for name in rounded)
    assert [event.done for event in build.events(QUANTIZE) if event.total] == [0, 1, 2]
    assert any("rounded to nearest" in event.message for event in build.events(QUANTIZE) if event.type == "warning")
    assert "rounded_to_nearest" in [finding["code"] for finding in build.reports["audit"]["findings"]]


@pytest.mark.parametrize("fused", [False, True])
def test_unpacked_experts_give_the_fused_modules_output(fused):
    import torch
    import transformers
    from safetensors.torch import load_file

    from workers.steps.quantize.with_llmcompressor import load_unfused

    folder = tiny_model("qwen3_5_moe", fused_experts=fused)
    path = "model.language_model.layers.1.mlp.experts"
    original = transformers.AutoModelForImageTextToText.from_pretrained(folder, experts_implementation="eager")
    unpacked = load_unfused(str(folder)).get_submodule(path).float()
    torch.manual_seed(0)
    inputs = (torch.randn(64, 256), torch.rand(64, 4).topk(2).indices, torch.rand(64, 2))
    torch.testing.assert_close(unpacked(*inputs), original.get_submodule(path).float()(*inputs))

    # The plan's view of the file, which the audit compares against, holds the same projections.
    stored = load_file(folder / "model.safetensors")
    experts = [item for item in dissect(read_folder(folder)).linears if item.role is Role.EXPERTS and item.layer == 1]
    assert len(experts) == 12
    for linear in experts:
        weight = stored[linear.tensor].flatten()[linear.offset :][: linear.elements].view(linear.rows, linear.columns)
        assert torch.equal(unpacked.get_submodule(linear.name.removeprefix(f"{path}.")).weight, weight.float())
