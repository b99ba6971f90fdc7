"""Every scheme, made by the real quantizer, passed by the audit, and decoded again."""

import json

import numpy as np
import pytest

from app.core.audit.run import audit
from app.core.model.folder import read_folder
from app.core.model.smoothing import FACTORS_FILE
from app.core.plan.types import AcceptedPlan
from tests.quantize.test_stream import STREAMED, KilledError
from tests.support.schemes import RECIPES
from tests.support.steps import tensor_bytes
from tests.support.tiny_models import VOCABULARY, copy_of, tiny_model

pytestmark = pytest.mark.slow

# The relative error of the logits. Plain rounding to 4 bits leaves about 0.2 in these models.
LIMITS = {"int8-weights": 0.02, "int8": 0.03, "fp8": 0.08, "fp8-block": 0.08}
FOUR_BIT_LIMIT = 0.3
TOKENS = np.random.default_rng(1).integers(12, VOCABULARY, (4, 96))


def load(folder):
    import torch
    import transformers

    composite = "text_config" in json.loads((folder / "config.json").read_text())
    auto_class = transformers.AutoModelForImageTextToText if composite else transformers.AutoModelForCausalLM
    return auto_class.from_pretrained(folder, dtype=torch.float32)


def logit_error(context, source):
    import torch

    from workers.steps.verify.dequantize import dequantize

    (plain := context.folder / "plain").mkdir()
    dequantize(context.workspace.checkpoint, context.plan, plain)
    with torch.no_grad():
        ours, original = (load(folder)(torch.from_numpy(TOKENS)).logits for folder in (plain, source))
    return float(torch.dist(ours, original) / original.norm())


def with_outliers(model_type, folder):
    """The same function, with a few channels of each norm's output made 30 times larger, as in trained models."""
    from safetensors.torch import load_file, save_file

    path = copy_of(tiny_model(model_type), folder) / "model.safetensors"
    tensors = load_file(path)
    for name, tensor in tensors.items():
        if name.endswith("layernorm.weight"):
            tensor[::37] *= 32
        elif name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight", "gate_proj.weight", "up_proj.weight")):
            tensor[:, ::37] /= 32
    save_file(tensors, path, metadata={"format": "pt"})
    return folder


@pytest.mark.parametrize("model_type", ["llama", "qwen2_moe"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_scheme_has_its_planned_size_and_stays_close_to_the_original(built, recipe, model_type):
    source = tiny_model(model_type)
    context = built(source, **RECIPES[recipe])
    assert read_folder(context.workspace.checkpoint).tensor_bytes == context.plan.estimate.output_bytes
    assert 0 < logit_error(context, source) < LIMITS.get(recipe, FOUR_BIT_LIMIT)
    standalone = audit(context.workspace.checkpoint, source)
    assert standalone.findings == []


@pytest.mark.parametrize("model_type", STREAMED)
def test_smoothing_leaves_the_function_of_every_family_as_it_was(built, model_type):
    source = tiny_model(model_type, fused_experts=model_type == "qwen3_5_moe")
    context = built(source, method={"type": "int8", "algorithm": "rtn", "smoothing": 0.9})
    assert context.reports["audit"]["smoothed_sites"] >= 4
    assert logit_error(context, source) < 0.05


def test_smoothing_spares_the_activations_their_outliers(built, tmp_path):
    import torch

    from workers.steps.verify.dequantize import dequantize

    def quantize_each_token(_, inputs):
        steps = inputs[0].abs().amax(-1, keepdim=True) / 127
        return (inputs[0] / steps).round() * steps

    source, errors = with_outliers("llama", tmp_path / "source"), []
    for strength in (0, 0.6):
        context = built(source, method={"type": "int8", "smoothing": strength})
        (plain := context.folder / "plain").mkdir()
        dequantize(context.workspace.checkpoint, context.plan, plain)
        model = load(plain)
        for name, module in model.named_modules():
            if name.endswith("_proj"):
                module.register_forward_pre_hook(quantize_each_token)
        with torch.no_grad():
            errors.append(torch.dist(*(one(torch.from_numpy(TOKENS)).logits for one in (model, load(source)))))
    assert errors[1] < 0.4 * errors[0]


def test_awq_protects_the_weights_of_large_inputs(built, tmp_path):
    source = with_outliers("llama", tmp_path / "source")
    rounded = logit_error(built(source, method={"type": "nvfp4", "activations": False, "algorithm": "rtn"}), source)
    assert logit_error(built(source, method="awq"), source) < 0.8 * rounded


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text", "mixtral", "granitemoe", "phi3", "qwen3_5_moe"])
def test_fp8_needs_no_data_and_so_takes_any_family(prepared, model_type):
    from workers.steps.audit import audit_checkpoint
    from workers.steps.export.checkpoint import export
    from workers.steps.quantize.step import quantize

    source = tiny_model(model_type, fused_experts=model_type == "qwen3_5_moe")
    context = prepared(source, method="fp8")
    context.workspace.calibration_tokens.unlink()
    for step in (quantize, export, audit_checkpoint):
        step(context)
    assert (context.plan.backend, context.reports["quantization"]["batch_size"]) == ("stream", None)
    assert logit_error(context, source) < 0.1


def test_kv_scales_cover_twice_the_largest_key_and_value(built):
    import torch
    from safetensors.torch import load_file

    source = tiny_model("qwen3_5_text")
    context = built(source, method="fp8", kv_cache="fp8")
    saved = load_file(context.workspace.checkpoint / "model.safetensors")
    with torch.no_grad():
        cache = load(source)(torch.from_numpy(np.load(context.workspace.calibration_tokens)), use_cache=True)
    layer = cache.past_key_values.layers[1]  # The first layer is a DeltaNet, and keeps no keys.
    assert {name: value.item() for name, value in saved.items() if name.endswith(("k_scale", "v_scale"))} == {
        "model.layers.1.self_attn.k_scale": pytest.approx(2 * layer.keys.abs().max().item() / 448, rel=1e-3),
        "model.layers.1.self_attn.v_scale": pytest.approx(2 * layer.values.abs().max().item() / 448, rel=1e-3),
    }


@pytest.mark.parametrize("method", ["fp8", "gptq", "nvfp4"])
def test_a_tied_head_is_untied_when_a_rule_quantizes_it(built, method):
    source = tiny_model("qwen3")
    context = built(source, method="fp8", rules=[{"match": ["lm_head"], "method": method}])
    files, name = read_folder(context.workspace.checkpoint), "model.embed_tokens.weight"
    assert files.config["tie_word_embeddings"] is False
    assert tensor_bytes(context.workspace.checkpoint)[name] == tensor_bytes(source)[name]
    assert "head_untied" in [warning.code for warning in context.plan.warnings]
    assert logit_error(context, source) < FOUR_BIT_LIMIT


@pytest.mark.parametrize("recipe", ["awq", "nvfp4-gptq", "mixed", "mixed-solved"])
def test_a_resumed_build_of_any_scheme_writes_the_same_bytes(prepared, monkeypatch, tmp_path, recipe):
    from workers.steps.quantize.step import quantize
    from workers.steps.quantize.stream.output import LayerFiles

    def attempt(resume_folder):
        context = prepared(tiny_model("qwen2_moe"), resume_folder, any_gpu=True, **RECIPES[recipe])
        quantize(context)
        return context

    def dying(self, layer, packed, write=LayerFiles.write):
        if layer == 1:
            raise KilledError
        write(self, layer, packed)

    with monkeypatch.context() as patch, pytest.raises(KilledError):  # noqa: PT012
        patch.setattr(LayerFiles, "write", dying)
        attempt(tmp_path)
    resumed = attempt(tmp_path)
    assert resumed.reports["quantization"]["resumed_layers"] == 1
    assert tensor_bytes(resumed.workspace.packed) == tensor_bytes(attempt(None).workspace.packed)


def test_llmcompressor_makes_asymmetric_integers_too(built):
    source = tiny_model("llama")
    context = built(source, method={"type": "gptq", "symmetric": False}, backend="llmcompressor")
    assert context.reports["audit"]["formats"] == ["pack-quantized, 4 bits, group 128, asymmetric"]
    assert logit_error(context, source) < FOUR_BIT_LIMIT


def changing(name, change, file="model.safetensors"):
    def damage(folder):
        from safetensors.torch import load, save_file

        tensors = load((folder / file).read_bytes())
        tensors[name] = change(tensors[name])
        save_file({key: value for key, value in tensors.items() if value is not None}, folder / file)

    return damage


def reconfiguring(change):
    def damage(folder):
        config = json.loads((folder / "config.json").read_text())
        change(config)
        (folder / "config.json").write_text(json.dumps(config))

    return damage


def target_the_fused_name(config):
    config["quantization_config"]["config_groups"]["group_0"]["targets"].insert(0, "re:.*qkv_proj$")
    groups = config["quantization_config"]["config_groups"]
    groups["group_1"]["targets"] = ["re:.*self_attn.[qkvo]_proj$", "lm_head"]


def flip_one_bit(words):
    words[3, 1] ^= 1 << 8
    return words


LAYER = "model.layers.1."
DAMAGE = {
    "int8": {
        "a norm left as it was": (changing(f"{LAYER}input_layernorm.weight", lambda w: w * 0 + 1), "tensor_changed"),
        "a router off by 2%": (changing(f"{LAYER}mlp.gate.weight", lambda w: w * 1.02), "tensor_changed"),
        "a module off by 5%": (changing(f"{LAYER}self_attn.q_proj.weight_scale", lambda s: s * 1.05), "weights_differ"),
        "other factors": (changing(f"{LAYER}mlp.experts.2.up_proj", lambda f: f.flip(0), FACTORS_FILE), "weights_d"),
        "a negative factor": (changing(f"{LAYER}input_layernorm", lambda f: -f, FACTORS_FILE), "invalid_smoothing"),
        "no factors": (lambda folder: (folder / FACTORS_FILE).unlink(), "invalid_smoothing"),
    },
    "awq": {
        "shifted zero points": (changing(f"{LAYER}self_attn.o_proj.weight_zero_point", lambda z: z * 0), "weights_d"),
        "one wrong zero point": (changing(f"{LAYER}self_attn.o_proj.weight_zero_point", flip_one_bit), "weights_d"),
        "a module off by 25%": (changing(f"{LAYER}self_attn.q_proj.weight_scale", lambda s: s * 1.25), "weights_d"),
    },
    "mixed": {
        "a lost key scale": (changing(f"{LAYER}self_attn.k_scale", lambda s: None), "missing_tensor"),
        "a value scale of zero": (changing(f"{LAYER}self_attn.v_scale", lambda s: s * 0), "invalid_input_scale"),
        "a head off by 5%": (changing("lm_head.weight_scale", lambda s: s * 1.05), "weights_differ"),
        "a pattern that takes the fused name": (reconfiguring(target_the_fused_name), "fused_mismatch"),
    },
}


@pytest.mark.parametrize("recipe", DAMAGE)
def test_the_audit_finds_damage_in_smoothed_and_mixed_checkpoints(built, tmp_path, recipe):
    source = tiny_model("qwen2_moe")
    sound, missed = built(source, **RECIPES[recipe]).workspace.checkpoint, []
    for what, (damage, code) in DAMAGE[recipe].items():
        damage(folder := copy_of(sound, tmp_path / what))
        errors = [finding.code for finding in audit(folder, source).findings if finding.severity == "error"]
        if not any(error.startswith(code) for error in errors):
            missed.append((what, errors))
    assert missed == []


def test_the_audit_finds_one_member_of_a_fused_layer_in_another_scheme(built, tmp_path):
    """Each module fits its config group, so only the rule for fused layers can tell."""
    from safetensors.torch import load_file, save_file

    source, module = tiny_model("llama"), "model.layers.0.self_attn.k_proj"
    folder = copy_of(built(source, method="fp8").workspace.checkpoint, tmp_path / "spliced")
    donor = built(source, method={"type": "int8", "smoothing": 0}).workspace.checkpoint
    spliced = {name: value for name, value in load_file(donor / "model.safetensors").items() if module in name}
    save_file(load_file(folder / "model.safetensors") | spliced, folder / "model.safetensors")
    group = read_folder(donor).config["quantization_config"]["config_groups"]["group_0"] | {"targets": [module]}

    def add_group(config):
        config["quantization_config"]["format"] = "mixed-precision"
        config["quantization_config"]["config_groups"]["group_1"] = group

    reconfiguring(add_group)(folder)
    assert [finding.code for finding in audit(folder, source).findings] == ["fused_mismatch"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_projection_of_zeros_stays_zero_and_passes_the_audit(built, tmp_path, recipe):
    """Layers that were added to a model to be trained later start like this."""
    source, name = copy_of(tiny_model("llama"), tmp_path / "source"), f"{LAYER}self_attn.o_proj.weight"
    changing(name, lambda weight: weight * 0)(source)
    context = built(source, **RECIPES[recipe])
    assert context.reports["audit"]["findings"] == []
    assert context.reports["audit"]["module_errors"][name.removesuffix(".weight")] == 0


@pytest.mark.parametrize("method", ["gptq", "nvfp4"])
def test_a_job_planned_by_the_first_release_builds_the_same_checkpoint(built, prepared, method):
    from workers.steps.export.checkpoint import export
    from workers.steps.quantize.step import quantize

    fields = {"method": method, "modules": {"ignore": ["layers.0.mlp"]}}
    context = prepared(tiny_model("llama"), **fields)
    stored = context.plan.model_dump(exclude={"assignment", "schemes"})
    stored["method"] = context.plan.method.identity()
    context.plan = AcceptedPlan.model_validate(stored)
    quantize(context)
    export(context)
    now = built(tiny_model("llama"), **fields).workspace.checkpoint
    for name in ("config.json", "model.safetensors"):
        assert (context.workspace.checkpoint / name).read_bytes() == (now / name).read_bytes()
