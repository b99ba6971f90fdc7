import json

import numpy as np
import pytest

from app.core.families import FAMILIES
from app.core.model.weights import Weights
from app.core.protocol import EVENTS_FILE
from tests.support.steps import tensor_bytes
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.slow

STREAMED = [model_type for family in FAMILIES if family.backends[0] == "stream" for model_type in family.model_types]
ACTIVATION_SCALE_TOLERANCE = 0.04


def final_hidden_states(folder, tokens, weights=None):
    """By transformers' whole model, optionally with some projections replaced."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.load_state_dict(weights or {}, strict=False)
    with torch.no_grad():
        return model, model.model(torch.from_numpy(tokens)).last_hidden_state


def unpacked(method, saved, module):
    import torch

    from workers.steps.quantize.stream.codecs import codec_for

    parts = {name.rpartition(".")[2]: value[None] for name, value in saved.items() if name.startswith(f"{module}.")}
    return codec_for(method.treatment().scheme, torch.bfloat16).unpack(parts)[0]


@pytest.mark.parametrize("model_type", STREAMED)
def test_layer_by_layer_equals_the_whole_model(prepared, model_type):
    import torch
    import transformers

    from workers.steps.quantize.stream.activations import Activations
    from workers.steps.quantize.stream.decoder import Decoder
    from workers.steps.quantize.stream.passes import Passes
    from workers.steps.quantize.task import prepare_task

    folder = tiny_model(model_type, fused_experts=model_type == "qwen3_5_moe")
    task = prepare_task(prepared(folder))
    assert task.context.plan.backend == "stream"
    tokens = task.tokens[:3]
    with torch.inference_mode(), Weights(folder, task.contents.source.files) as weights:
        decoder, hidden = Decoder(task, weights), Activations(task.device, on_device=True)
        hidden[0] = decoder.embed(tokens)
        decoder.drop_embeddings()
        for index in range(task.context.plan.source.layers):
            with decoder.loaded(index, decoder.read_layer(index)) as layer:
                passes = Passes(layer, hidden)
                passes.keep_attention()
                passes.inputs_of("mlp", 0)
                passes.propagate()

        whole = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
        whole = getattr(whole, "language_model", whole)
        torch.testing.assert_close(whole.norm(hidden[0]), whole(tokens).last_hidden_state, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "fused"),
    [("cohere2_moe", False), ("cohere2_moe", True), ("qwen3_5_moe", True), ("qwen2_moe", False), ("llama", False)],
)
def test_nvfp4_weights_are_llmcompressors(built, model_type, fused):
    source = tiny_model(model_type, fused)
    ours, theirs = (
        tensor_bytes(built(source, any_gpu=True, method="nvfp4", backend=backend).workspace.checkpoint)
        for backend in ("stream", "llmcompressor")
    )
    assert ours.keys() == theirs.keys()
    for name in ours:
        if name.endswith(".input_global_scale"):
            expected = pytest.approx(np.frombuffer(theirs[name], np.float32)[0], rel=ACTIVATION_SCALE_TOLERANCE)
            assert np.frombuffer(ours[name], np.float32)[0] == expected, name
        else:
            assert ours[name] == theirs[name], name


@pytest.mark.parametrize("method", [{}, {"format": "compressed-tensors"}, {"bits": 8, "group_size": 32}])
def test_gptq_is_closer_to_the_original_than_rounding(built, method):
    import torch
    from safetensors.torch import load_file

    folder = tiny_model("llama")
    context = built(folder, method=method)
    plan, saved = context.plan, load_file(context.workspace.checkpoint / "model.safetensors")
    tokens = np.load(context.workspace.calibration_tokens)
    model, expected = final_hidden_states(folder, tokens)
    solved, rounded, limit = {}, {}, 2 ** (plan.method.bits - 1)
    for name, weight in model.state_dict().items():
        if name.endswith("_proj.weight"):
            module = name.removesuffix(".weight")
            solved[name] = unpacked(plan.method, saved, module)
            groups = weight.unflatten(1, (-1, plan.method.group_size))
            scales = groups.abs().amax(-1, keepdim=True) / (limit - 0.5)
            rounded[name] = ((groups / scales).round().clamp(-limit, limit - 1) * scales).flatten(1)
    errors = [torch.dist(final_hidden_states(folder, tokens, weights)[1], expected) for weights in (solved, rounded)]
    assert errors[0] < 0.8 * errors[1]


def test_qep_is_the_formula_evaluated_directly(built, monkeypatch):
    """X and Xq come from transformers' whole models, before and after quantizing, and the formula is in float64."""
    import torch
    from safetensors.torch import load_file

    from workers.steps.quantize.stream.algorithms import gptq as solver

    solved, solve = [], solver.solve
    monkeypatch.setattr(
        solver, "solve", lambda weights, *rest: solved.append(weights[0].clone()) or solve(weights, *rest)
    )
    folder, alpha = tiny_model("llama"), 0.7
    context = built(folder, method={"qep": True, "qep_alpha": alpha})
    assert context.reports["quantization"]["batch_size"] < 24  # So the sums were taken in chunks.
    saved, tokens = (
        load_file(context.workspace.checkpoint / "model.safetensors"),
        np.load(context.workspace.calibration_tokens),
    )
    modules = [name.removesuffix(".qweight") for name in saved if name.endswith(".qweight")]
    weights = {f"{name}.weight": unpacked(context.plan.method, saved, name) for name in modules}
    original, quantized = (
        final_hidden_states(folder, tokens[:1])[0],
        final_hidden_states(folder, tokens[:1], weights)[0],
    )

    def inputs_of(model, name):
        caught = []
        with torch.no_grad(), model.get_submodule(name).register_forward_pre_hook(lambda _, x: caught.extend(x)):
            model(torch.from_numpy(tokens))
        return caught[0].flatten(0, 1).double()

    # Each layer is solved as q/k/v, o, gate/up and down.
    for call, path in ((4, "self_attn.q_proj"), (5, "self_attn.o_proj"), (6, "mlp.gate_proj")):
        name = f"model.layers.1.{path}"
        w, x, xq = original.get_submodule(name).weight.double(), inputs_of(original, name), inputs_of(quantized, name)
        h = xq.T @ xq
        shift = alpha * w @ (x - xq).T @ xq @ torch.linalg.inv(h + 0.01 * h.diagonal().mean() * torch.eye(len(h)))
        assert torch.dist(solved[call][: len(w)].double() - w, shift) < 1e-3 * shift.norm()
    assert torch.equal(solved[7], original.get_submodule("model.layers.1.mlp.down_proj").weight)


class KilledError(Exception):
    pass


@pytest.mark.parametrize("method", [{"qep": True}, {"qep": False, "format": "compressed-tensors"}, "nvfp4"], ids=str)
def test_a_resumed_build_writes_the_same_bytes(prepared, monkeypatch, tmp_path, method):
    from workers.steps.quantize.step import quantize
    from workers.steps.quantize.stream.output import LayerFiles

    def attempt(resume_folder):
        spec = {"method": method, "modules": {"preset": "mlp_only"}}
        context = prepared(tiny_model("cohere2_moe"), resume_folder, any_gpu=True, **spec)
        quantize(context)
        return context

    unbroken, write = tensor_bytes(attempt(None).workspace.packed), LayerFiles.write
    for last in (1, 2):  # The second attempt dies too, one layer further on.

        def dying(self, layer, packed, last=last):
            if layer == last:
                raise KilledError
            write(self, layer, packed)

        with monkeypatch.context() as patch, pytest.raises(KilledError):  # noqa: PT012
            patch.setattr(LayerFiles, "write", dying)
            attempt(tmp_path / "resume")
    resumed = attempt(tmp_path / "resume")
    assert resumed.reports["quantization"]["resumed_layers"] == 2
    assert tensor_bytes(resumed.workspace.packed) == unbroken


def test_another_recipes_layers_are_not_resumed(built, tmp_path):
    built(tiny_model("llama"), resume_folder=tmp_path, method="nvfp4")
    context = built(tiny_model("llama"), resume_folder=tmp_path, method="nvfp4", modules={"preset": "mlp_only"})
    assert context.reports["quantization"]["resumed_layers"] == 0
    assert "starts again" in (context.folder / EVENTS_FILE).read_text()


@pytest.mark.parametrize("method", ["gptq", {"type": "nvfp4", "calibrate_all_experts": False}], ids=str)
def test_an_expert_that_no_token_chooses_is_still_calibrated(prepared, method):
    from workers.steps.audit import audit_checkpoint
    from workers.steps.export.checkpoint import export
    from workers.steps.quantize.step import quantize

    context = prepared(tiny_model("cohere2_moe"), method=method, modules={"preset": "mlp_only"})
    np.save(context.workspace.calibration_tokens, np.full((8, 128), 100))
    for step in (quantize, export, audit_checkpoint):
        step(context)
    assert context.reports["audit"]["passed"]
    events = [json.loads(line) for line in (context.folder / EVENTS_FILE).read_text().splitlines()]
    assert any("No token reached 6 experts" in event["message"] for event in events) == (method != "gptq")


def test_wide_hessians_are_summed_in_stripes():
    import torch

    from workers.steps.quantize.stream.statistics import add_to_hessian, mirrored

    inputs, upper = torch.randn(16, 2100), torch.zeros(2100, 2100)
    add_to_hessian(upper, inputs)
    torch.testing.assert_close(mirrored(upper), inputs.T @ inputs)


@pytest.mark.parametrize(("lowest", "damping"), [(0.5, 0.01), (-0.05, 0.1), (-0.5, 1.0)])
def test_qep_damps_a_hessian_until_it_can_be_inverted(lowest, damping):
    """Sums over massive activations lose so much to rounding that a Hessian can come out indefinite."""
    import torch

    from workers.steps.quantize.stream.algorithms import qep

    energies, weight = torch.tensor([lowest, *[1.0] * 63]), torch.ones(2, 64)
    result, used = qep.shifted(weight, torch.diag(energies), torch.eye(64), alpha=0.5)
    assert used == damping
    torch.testing.assert_close(result, weight + 0.5 / (energies + damping * energies.mean()))


def test_qep_names_a_hessian_that_is_not_finite():
    import torch

    from app.core.errors import QuantkilnError
    from workers.steps.quantize.stream.algorithms import qep

    with pytest.raises(QuantkilnError, match="however much it was damped"):
        qep.shifted(torch.ones(2, 4), torch.full((4, 4), torch.nan), torch.eye(4), alpha=0.5)
