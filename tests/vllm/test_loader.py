"""The product's checkpoints, in the model classes and the weight loader of the vLLM that it installs."""

import json
import re
import shutil
from dataclasses import dataclass

import numpy as np
import pytest

from app.core.proof.vllm_log import EXPERT_INPUT_SCALES_MISSING, ONLY_OPTIONAL_WEIGHTS_MISSING, known_failure
from app.core.protocol import REQUEST_FILE, StepRequest
from app.core.serving import build_serve_command
from tests.support.schemes import RECIPES
from tests.support.steps import SMALL_JOB, Build
from tests.support.tiny_models import VOCABULARY, copy_of, tiny_model
from tests.support.vllm_installed import UNQUANTIZED, configure_in_vllm, load_in_vllm, require_vllm
from workers.steps.context import StepContext

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class Case:
    model_type: str
    spec: dict
    schemes: dict[str, str]
    """The class that vLLM must choose, by a pattern for its layers' names. The first match counts."""
    false_alarms: tuple[str, ...] = ()
    """Patterns for what weight tracking wrongly calls missing. Each must still occur, so that none outlives its bug."""
    unfilled: tuple[str, ...] = ()
    """Patterns for the parameters that vLLM allocates although the format has no tensor for them."""
    kv_cache_dtype: str = "auto"


LEFT_ALONE = r"lm_head$|visual\.|gate$|in_proj_ba$|conv1d$"
EXPERTS = r"\.routed_experts$"
# vLLM 0.35 reaches Qwen2-MoE's shared expert by two names, loads it by one and tracks it by the other.
SHARED_EXPERT_ALIASES = r"\.mlp\.experts\._shared_experts\._layer\."
# vLLM 0.35 gives GPTQ experts biases that default to zero, and then wants them from the checkpoint.
EXPERT_BIASES = r"\.routed_experts\.w(13|2)_bias$"
# It also wants activation scales from experts whose activations keep 16 bits.
EXPERT_INPUT_SCALES = r"\.routed_experts\.w(13|2)_input_global_scale$"
# Only speculative decoding loads the multi-token predictor, and vLLM 0.35 takes GPTQ's groups to be in order.
NEVER_LOADED = r"^mtp\.|\.g_idx$"


def everywhere(linear, experts):
    return {LEFT_ALONE: UNQUANTIZED, EXPERTS: experts, "": linear}


GPTQ = everywhere("AutoGPTQLinearMethod", "AutoGPTQMoEMethod")
PACKED = everywhere("CompressedTensorsWNA16", "CompressedTensorsWNA16MoEMethod")
NVFP4 = everywhere("CompressedTensorsW4A4Fp4", "CompressedTensorsW4A4Nvfp4MoEMethod")
FP8 = everywhere("CompressedTensorsW8A8Fp8", "CompressedTensorsW8A8Fp8MoEMethod")
INT8 = everywhere("CompressedTensorsW8A8Int8", "CompressedTensorsW8A8Int8MoEMethod")
MXFP4 = everywhere("CompressedTensorsW4A4Mxfp4", "CompressedTensorsW4A4Mxfp4MoEMethod")
FIRST_MLP = {r"layers\.0\.mlp\..*_proj$": INT8[""], r"layers\.0\.mlp.*\.routed_experts$": INT8[EXPERTS]}
# For each recipe, these are its schemes, and the parameters of its experts that no checkpoint fills.
EXPECTED = {
    "gptq": (GPTQ, (EXPERT_BIASES,)),
    **dict.fromkeys(("int8-weights", "asymmetric", "awq"), (PACKED, ())),
    **dict.fromkeys(("nvfp4", "nvfp4-gptq"), (NVFP4, ())),
    "nvfp4-weights": (NVFP4, (EXPERT_INPUT_SCALES,)),
    **dict.fromkeys(("fp8", "fp8-block"), (FP8, ())),
    **dict.fromkeys(("mxfp4", "mxfp4-rtn"), (MXFP4, ())),
    "int8": (INT8, ()),
    "mixed": ({r"self_attn\.|lm_head$": FP8[""]} | NVFP4, ()),
    "mixed-solved": ({r"self_attn\.": FP8[""], "lm_head$": PACKED[""]} | FIRST_MLP | PACKED, ()),
}


def case_of(model_type, recipe):
    spec, (schemes, optional_in_experts) = RECIPES[recipe], EXPECTED[recipe]
    unfilled = optional_in_experts if "moe" in model_type else ()
    aliases = (SHARED_EXPERT_ALIASES,) if model_type == "qwen2_moe" else ()
    if model_type == "cohere2_moe" and "rules" in spec:  # vLLM gives this family no head of its own.
        spec = spec | {"rules": spec["rules"][:-1]}
    return Case(model_type, spec, schemes, unfilled + aliases, unfilled, spec.get("kv_cache", "auto"))


MLP_ONLY = {"modules": {"preset": "mlp_only"}}
CASES = {
    f"{model_type}-{name}": case_of(model_type, name)
    for model_type in ("llama", "qwen3_moe", "qwen2_moe", "cohere2_moe", "qwen3_5")
    for name in RECIPES
} | {
    "llama-gptq-8-bits": Case("llama", {"method": {"bits": 8, "group_size": 32}}, GPTQ),
    "qwen3_5-gptq-mlp-only": Case("qwen3_5", MLP_ONLY, {r"_attn\.": UNQUANTIZED} | GPTQ),
    "qwen3_5-nvfp4-mlp-only": Case("qwen3_5", MLP_ONLY | {"method": "nvfp4"}, {r"_attn\.": UNQUANTIZED} | NVFP4),
    **{f"{name}-fp8": Case(name, {"method": "fp8"}, FP8) for name in ("gemma2", "mixtral", "granitemoe", "phi3")},
    "qwen3-tied-head": Case("qwen3", RECIPES["mixed"], EXPECTED["mixed"][0], kv_cache_dtype="fp8"),
    "qwen3_5_text-full-wrapper": Case("qwen3_5_text", {"save_format": "full_wrapper"}, GPTQ),
}

LAYER = "model.layers.0"
# The case that is spoiled, and what becomes of the tensors whose names begin so. None drops them.
SPOILED = {
    "no-norm": ("llama-int8-weights", "model.norm.weight", None),
    "no-key-scales": ("llama-int8-weights", f"{LAYER}.self_attn.k_proj.weight_scale", None),
    "no-expert": ("qwen3_moe-int8-weights", f"{LAYER}.mlp.experts.1.", None),
    "no-shared-expert": ("qwen2_moe-int8-weights", f"{LAYER}.mlp.shared_expert.down_proj.", None),
    "wrong-shape": ("llama-int8-weights", f"{LAYER}.mlp.down_proj.weight_scale", lambda tensor: tensor[:, :1]),
    "wrong-dtype": ("llama-nvfp4", f"{LAYER}.mlp.down_proj.weight_scale", lambda tensor: tensor.float()),
}


def build(case, folder):
    """The checkpoint and its published flags. The steps run in this process, to spare each the import of torch."""
    from workers.steps.export.checkpoint import export
    from workers.steps.fetch import fetch
    from workers.steps.quantize.step import quantize

    job = Build.of(SMALL_JOB | {"model": str(tiny_model(case.model_type))} | case.spec, folder)
    request = StepRequest(job_id="job_test", spec=job.spec, plan=job.plan, workspace=job.workspace)
    (folder / REQUEST_FILE).write_text(request.model_dump_json())
    context = StepContext(folder)
    context.request.reports = context.reports
    fetch(context)
    np.save(job.workspace.calibration_tokens, np.random.default_rng(0).integers(12, VOCABULARY, (8, 128)))
    quantize(context)
    export(context)
    return job.workspace.checkpoint, build_serve_command(job.spec, job.plan, "unused").arguments[2:]


def spoil(checkpoint, folder, prefix, change):
    from safetensors.torch import load_file, save_file

    weights = copy_of(checkpoint, folder) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    chosen = {name: tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
    assert chosen
    changed = {name: change(tensor).contiguous() for name, tensor in chosen.items() if change}
    save_file(tensors | changed, weights, metadata={"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    require_vllm()
    root = tmp_path_factory.mktemp("checkpoints")
    checkpoints = {name: build(case, root / name) for name, case in CASES.items()}
    for name, (sound, prefix, change) in SPOILED.items():
        folder, flags = checkpoints[sound]
        checkpoints[name] = spoil(folder, root / name, prefix, change), flags
    return load_in_vllm(checkpoints)


def assert_just_these(names, patterns):
    assert [name for name in names if not any(re.search(pattern, name) for pattern in patterns)] == []
    assert [pattern for pattern in patterns if not any(re.search(pattern, name) for name in names)] == []


@pytest.mark.parametrize("name", CASES)
def test_vllm_loads_every_tensor_into_the_intended_scheme(loaded, name):
    case, result = CASES[name], loaded[name]
    assert result.traceback is None, result.traceback
    assert_just_these(result.untracked, case.false_alarms)
    assert_just_these(result.unfilled, case.unfilled)
    assert [tensor for tensor in result.unplaced if not re.search(NEVER_LOADED, tensor)] == []
    assert result.schemes == {
        layer: next(scheme for pattern, scheme in case.schemes.items() if re.search(pattern, layer))
        for layer in result.schemes
    }
    assert set(result.schemes.values()) - {UNQUANTIZED}
    assert result.kv_cache_dtype == case.kv_cache_dtype
    # A scale that was not loaded stays at one.
    assert {scale == 1 for pair in result.kv_scales.values() for scale in pair} == {case.kv_cache_dtype == "auto"}


def test_weight_tracking_names_a_missing_tensor(loaded):
    result = loaded["no-norm"]
    assert "not initialized from checkpoint" in result.error
    assert result.untracked == result.unfilled == ["model.norm.weight"]


@pytest.mark.parametrize(
    ("name", "parameter"),
    [
        ("no-key-scales", "qkv_proj.weight_scale"),
        ("no-expert", "routed_experts.w2_weight_packed"),
        ("no-shared-expert", "down_proj.weight_packed"),
    ],
)
def test_the_loss_of_one_part_of_a_layer_leaves_its_parameter_unfilled(loaded, name, parameter):
    assert any(unfilled.startswith(LAYER) and unfilled.endswith(parameter) for unfilled in loaded[name].unfilled)


def test_a_wrong_shape_is_an_error(loaded):
    assert "load_weights" in loaded["wrong-shape"].traceback


def test_a_tensor_that_the_loader_silently_converts_is_found(loaded):
    assert (loaded["wrong-dtype"].error, loaded["wrong-dtype"].unplaced) == (None, [SPOILED["wrong-dtype"][1]])


def test_a_config_alone_gives_the_context_that_vllm_derives(tmp_path):
    plain, scaled = tmp_path / "plain", tmp_path / "scaled"
    plain.mkdir()
    config = json.loads(shutil.copy(tiny_model("llama") / "config.json", plain / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "linear", "factor": 4.0}
    (copy_of(plain, scaled) / "config.json").write_text(json.dumps(config))
    results = configure_in_vllm(
        {"plain": (plain, []), "scaled": (scaled, []), "too-long": (plain, ["--max-model-len", "2049"])}
    )
    assert [result.max_model_len for result in results.values()] == [2048, 8192, None]
    assert "greater than the derived max_model_len" in results["too-long"].error


def test_the_product_knows_every_false_alarm_of_weight_tracking(loaded):
    codes = {known_failure([loaded[name].error]).problem.code for name, case in CASES.items() if case.false_alarms}
    assert codes == {ONLY_OPTIONAL_WEIGHTS_MISSING, EXPERT_INPUT_SCALES_MISSING}
    assert known_failure([loaded["no-norm"].error]).problem.code == "vllm_weights_missing"
