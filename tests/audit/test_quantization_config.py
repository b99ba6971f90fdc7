"""`quantization_config` describes the disk, under vLLM's names too."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.audit.checkpoints import Case, gptq_parts

LAYER = "model.layers.0"
DOWN = f"{LAYER}.mlp.down_proj"
VLM_ATTENTION = [f"model.language_model.layers.0.self_attn.{name}_proj" for name in "qkv"]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"bits": 8}, "tensor_layout"),
        ({"group_size": 128}, "tensor_layout"),
        ({"group_size": -1}, "tensor_layout"),
        ({"group_size": 0}, "invalid_quantization_config"),
        ({"bits": "four"}, "invalid_quantization_config"),
        ({"dynamic": {"-:(": {}}}, "invalid_quantization_config"),
        ({"sym": False}, "invalid_zero_point"),
        ({"desc_act": True}, "invalid_group_index"),
        ({"lm_head": True}, "config_mismatch"),
        ({"dynamic": {"-:.*down_proj": {}}}, "config_mismatch"),
        ({"dynamic": {"-:.*qkv_proj": {}}}, "config_mismatch"),
        ({"dynamic": {r"-:.*\.q_proj": {}}}, "config_mismatch"),
        ({"dynamic": {"+:.*down_proj": {"bits": 8}}}, "tensor_layout"),
        ({"modules_in_block_to_quantize": [["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]]}, "config_mismatch"),
        ({"checkpoint_format": "marlin"}, "unsupported_format"),
        ({"quant_method": "awq"}, "unsupported_format"),
    ],
)
def test_gptq_settings_that_disagree_with_the_tensors(make_case, change, code):
    case = make_case()
    case.checkpoint.quantization.update(change)
    assert case.errors() == {code}


@pytest.mark.parametrize(
    ("settings_change", "weights_change", "code"),
    [
        ({}, {"num_bits": 8}, "tensor_layout"),
        ({}, {"group_size": 32}, "tensor_layout"),
        ({}, {"symmetric": False}, "missing_tensor"),
        ({}, {"type": "float"}, "invalid_quantization_config"),
        ({}, {"actorder": "bogus"}, "invalid_quantization_config"),
        ({}, {"strategy": "channel"}, "invalid_quantization_config"),
        ({"ignore": []}, {}, "config_mismatch"),
        ({"ignore": ["lm_head", DOWN]}, {}, "config_mismatch"),
        ({"ignore": ["lm_head", "re:.*gate_up_proj"]}, {}, "config_mismatch"),
        ({"ignore": ["re:["]}, {}, "invalid_quantization_config"),
        ({"config_groups": {}}, {}, "config_mismatch"),
        ({"quantization_status": "initialized"}, {}, "config_mismatch"),
        ({"format": "mxfp4-pack-quantized"}, {}, "invalid_quantization_config"),
        ({"format": "marlin-24"}, {}, "unsupported_format"),
        ({"transform_config": {"config_groups": {"u": {}}}}, {}, "unsupported_format"),
    ],
)
def test_compressed_tensors_settings_that_disagree_with_the_tensors(make_case, settings_change, weights_change, code):
    case = make_case("packed")
    case.checkpoint.quantization["config_groups"]["group_0"]["weights"].update(weights_change)
    case.checkpoint.quantization.update(settings_change)
    assert case.errors() == {code}


def test_activations_that_no_kernel_takes(make_case):
    case = make_case("nvfp4")
    case.checkpoint.quantization["config_groups"]["group_0"]["input_activations"]["symmetric"] = False
    assert case.errors() == {"invalid_quantization_config"}


def test_output_scales_are_not_taken_on_trust(make_case):
    case = make_case("packed")
    case.checkpoint.quantization["config_groups"]["group_0"]["output_activations"] = {"num_bits": 8}
    assert case.errors() == {"unsupported_format"}


def test_a_second_config_inside_text_config_must_agree(make_case):
    case = make_case(kind="vlm")
    case.checkpoint.config["text_config"]["quantization_config"] = case.checkpoint.quantization | {"bits": 8}
    assert case.errors() == {"config_mismatch"}


def test_input_scales_that_the_config_does_not_mention(make_case):
    case = make_case("nvfp4")
    del case.checkpoint.quantization["config_groups"]["group_0"]["input_activations"]
    assert case.errors() == {"unexpected_tensor"}


@pytest.mark.parametrize(("change", "errors"), [({}, set()), ({"group_size": 32}, {"config_mismatch"})])
def test_quantize_config_must_agree_with_config(make_case, change, errors):
    case = make_case()
    case.checkpoint.files["quantize_config.json"] = case.checkpoint.quantization | change
    assert case.errors() == errors


@pytest.mark.parametrize(
    ("stored_as", "part", "change"),
    [
        ("gptq", "qweight", lambda value: value.T.copy()),
        ("gptq", "qweight", lambda value: value.view(np.float32)),
        ("gptq", "scales", lambda value: value[:-1]),
        ("packed", "weight_shape", lambda value: value[::-1]),
        ("nvfp4", "weight_scale", lambda value: value.astype(np.float16)),
        ("nvfp4", "weight_global_scale", lambda value: value[:0]),
    ],
)
def test_a_part_of_the_wrong_shape_or_type(make_case, stored_as, part, change):
    case = make_case(stored_as)
    case[f"{DOWN}.{part}"] = change(case[f"{DOWN}.{part}"])
    assert case.errors() == {"tensor_layout"}


def test_a_group_size_that_does_not_divide_the_width(make_case):
    case = make_case()
    case.source.tensors[f"{DOWN}.weight"] = case.source.tensors[f"{DOWN}.weight"][:, :224]
    case[f"{DOWN}.qweight"], case[f"{DOWN}.g_idx"] = case[f"{DOWN}.qweight"][:28], case[f"{DOWN}.g_idx"][:224]
    assert case.errors() == {"tensor_layout"}


@pytest.mark.parametrize("stored_as", ["gptq", "packed"])
@pytest.mark.parametrize("plain", ["layers.1", "experts"])
def test_modules_left_plain_without_a_word(make_case, stored_as, plain):
    case = make_case(stored_as, "moe")
    case.leave_plain(plain)
    assert case.errors() == {"config_mismatch"}


@pytest.mark.parametrize("plain", [f"{LAYER}.self_attn.v_proj", "model.layers.1.mlp.experts.1.down_proj"])
def test_part_of_a_fused_layer_left_plain(make_case, plain):
    case = make_case("nvfp4", "moe")
    case.leave_plain(plain)
    case.checkpoint.quantization["ignore"].append(plain)
    assert case.errors() == {"fused_mismatch"}


@pytest.mark.parametrize(
    ("ignore", "errors"),
    [
        (VLM_ATTENTION, set()),
        ([r"re:.*layers\.0\.self_attn\.[qkv]_proj"], set()),
        # vLLM renames paths but not patterns, and it calls these `language_model.model.layers`.
        ([r"re:model\.language_model\.layers\.0\.self_attn\.[qkv]_proj"], {"config_mismatch"}),
        ([name.replace("language_model.", "") for name in VLM_ATTENTION], {"config_mismatch"}),
    ],
)
def test_ignore_is_matched_under_vllms_names(make_case, ignore, errors):
    case = make_case("packed", "vlm")
    case.leave_plain(*VLM_ATTENTION)
    case.checkpoint.quantization["ignore"] += ignore
    assert case.errors() == errors


@pytest.mark.parametrize(("kind", "entry"), [("vlm", "mtp"), ("vlm", "visual"), ("moe", "gate")])
def test_plain_modules_missing_from_ignore(make_case, kind, entry):
    case = make_case("nvfp4", kind)
    case.checkpoint.quantization["ignore"] = [
        item for item in case.checkpoint.quantization["ignore"] if entry not in item
    ]
    assert case.errors() == {"config_mismatch"}


@pytest.mark.parametrize(
    ("rule", "errors"), [(r"-:.*\.experts", set()), (r"-:.*\.experts\.\d+\..*", {"config_mismatch"})]
)
def test_dynamic_must_exclude_experts_by_the_name_of_their_layer(make_case, rule, errors):
    case = make_case("gptq", "moe")
    case.leave_plain("experts")
    case.checkpoint.quantization["dynamic"] = {rule: {}}
    assert case.errors() == errors


@pytest.mark.parametrize(
    ("rule", "errors"), [(".*0.mlp.*", set()), (".*0.mlp.(gate|up|down)_proj", {"config_mismatch"})]
)
def test_mixed_bits_need_a_rule_that_matches_the_fused_name(make_case, rule, errors):
    case = make_case()
    for module in (f"{LAYER}.mlp.{name}_proj" for name in ("gate", "up", "down")):
        case.store(module, gptq_parts(case.weight_of(module), bits=8))
    case.checkpoint.quantization["dynamic"] = {f"+:{rule}": {"bits": 8}}
    assert case.errors() & {"config_mismatch"} == errors
    assert case.audit().passed == (not errors)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    stored_as=st.sampled_from(["gptq", "packed", "nvfp4"]),
    place=st.integers(0, 1000),
    value=st.sampled_from([None, -1, 0, 10**30, 1.5, True, "", "re:(", [], [None], [[1]], {}, {"a": {}}]),
)
def test_any_json_in_any_place_gives_a_report(tmp_path_factory, stored_as, place, value):
    case = Case(tmp_path_factory.mktemp("case"), "vlm", stored_as)
    everywhere = list(places(case.checkpoint.files))
    container, key = everywhere[place % len(everywhere)]
    container[key] = value
    assert all(finding.message and finding.hint for finding in case.audit().findings)
