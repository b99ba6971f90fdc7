"""Faults in the values of quantized modules."""

import numpy as np
import pytest

from app.core.audit import decoder, measure
from tests.audit.checkpoints import FORMATS, GROUP, bf16, gptq_parts, nvfp4_parts, pack, solve

LAYER = "model.layers.1"
DOWN = f"{LAYER}.mlp.down_proj"
PACKED = ["gptq", "gptq8", "packed", "nvfp4"]


def codes_of(case):
    """A view with a row for each output, and the words of one group side by side."""
    return case[f"{DOWN}.qweight"].T if f"{DOWN}.qweight" in case.checkpoint.tensors else case[f"{DOWN}.weight_packed"]


def scales_of(case):
    return case[f"{DOWN}.scales"].T if f"{DOWN}.scales" in case.checkpoint.tensors else case[f"{DOWN}.weight_scale"]


def group(case, row, number):
    width = codes_of(case).shape[1] // scales_of(case).shape[1]
    return row, slice(number * width, (number + 1) * width)


@pytest.mark.parametrize("kind", ["dense", "moe", "vlm"])
@pytest.mark.parametrize("stored_as", PACKED)
def test_a_sound_checkpoint_has_no_findings(make_case, stored_as, kind):
    assert make_case(stored_as, kind).audit().findings == []


def test_the_report_gives_the_true_error_of_each_module_and_layer(make_case):
    case = make_case(kind="moe")
    expert = f"{LAYER}.mlp.experts.2.up_proj"
    weight = case.weight_of(expert)
    codes, scales = solve(weight, 4)
    error = np.linalg.norm((codes - 8.0) * scales.repeat(GROUP, axis=1) - weight) / np.linalg.norm(weight)

    report = case.audit()

    assert report.module_errors[f"{LAYER}.mlp.experts.*.up_proj"][2] == pytest.approx(error, abs=6e-4)
    assert [(layer.layer, layer.modules) for layer in report.layers] == [(0, 7), (1, 13)]
    assert error - 6e-4 <= report.layers[1].worst_error < 0.2
    assert (report.quantized_modules, report.formats) == (20, ["gptq, 4 bits, group 64"])


@pytest.mark.parametrize("stored_as", PACKED)
def test_small_panels_and_blocks_give_the_same_figures_and_find_damage_in_the_last(make_case, monkeypatch, stored_as):
    case = make_case(stored_as)
    codes_of(case)[-1] = 0
    whole = case.audit()
    monkeypatch.setattr(decoder, "PANEL_ELEMENTS", 8192)
    monkeypatch.setattr(measure, "BLOCK_ELEMENTS", 3000)

    in_pieces = case.audit()

    assert in_pieces.module_errors == pytest.approx(whole.module_errors, rel=0.01)
    assert [finding.tensors for finding in in_pieces.findings] == [finding.tensors for finding in whole.findings] != []


def zero_module(case):
    codes_of(case)[:] = 0


def zero_second_half(case):
    codes_of(case)[:, codes_of(case).shape[1] // 2 :] = 0


def swap_halves(case):
    for part in (codes_of(case), scales_of(case)):
        part[:] = np.roll(part, len(part) // 2, axis=0)


def swap_two_rows(case):
    for part in (codes_of(case), scales_of(case)):
        part[[40, 41]] = part[[41, 40]]


def zero_one_group(case):
    codes_of(case)[group(case, 77, 2)] = 0


def copy_one_group(case):
    codes_of(case)[group(case, 77, 2)] = codes_of(case)[group(case, 78, 2)]


def swap_two_words_in_every_row(case):
    codes_of(case)[:, [4, 5]] = codes_of(case)[:, [5, 4]]


def reverse_bytes(case):
    codes = np.ascontiguousarray(codes_of(case))
    codes_of(case)[:] = codes.view(np.uint32).byteswap().view(codes.dtype)


def swap_nibbles(case):
    data = np.ascontiguousarray(codes_of(case)).view(np.uint8)
    codes_of(case)[:] = (data << 4 | data >> 4).view(codes_of(case).dtype)


def shift_scales_by_a_group(case):
    scales_of(case)[:] = np.roll(scales_of(case), 1, axis=1)


def flip_one_word(case):
    codes_of(case)[9, 3] = ~codes_of(case)[9, 3] ^ 0x77


@pytest.mark.parametrize("stored_as", PACKED)
@pytest.mark.parametrize(
    "damage",
    [
        zero_module, zero_second_half, swap_halves, swap_two_rows, zero_one_group, copy_one_group,
        swap_two_words_in_every_row, reverse_bytes, swap_nibbles, shift_scales_by_a_group, flip_one_word,
    ],
)  # fmt: skip
def test_damaged_codes_are_pinned_on_their_module(make_case, stored_as, damage):
    case = make_case(stored_as)
    damage(case)
    assert case.errors() in ({"weights_differ"}, {"weights_damaged"})
    assert case.blamed() == {DOWN}


@pytest.mark.parametrize(
    ("where", "level"),
    [(np.s_[:], 8), (np.s_[5], 8), (np.s_[5, :GROUP], 8), (np.s_[:, 8:16], 8), (np.s_[:, 7], 15)],
    ids=["module", "row", "group", "word", "column"],
)
def test_weights_set_to_one_level(make_case, where, level):
    case = make_case()
    codes, _ = solve(case.weight_of(DOWN), 4)
    codes[where] = level
    codes_of(case)[:] = pack(codes, 4)
    assert case.blamed() == {DOWN}


def test_one_flipped_bit(make_case):
    case = make_case()
    codes_of(case)[9, 3] ^= 8
    assert "row 9, column 24" in case.audit().findings[0].message


def test_two_swapped_columns(make_case):
    case = make_case()
    codes, _ = solve(case.weight_of(DOWN), 4)
    codes[:, [3, 9]] = codes[:, [9, 3]]
    codes_of(case)[:] = pack(codes, 4)
    assert "2 from column 3" in case.audit().findings[0].message


def test_codes_one_level_off(make_case):
    case = make_case()
    codes, _ = solve(case.weight_of(DOWN), 4)
    codes_of(case)[:] = pack(np.minimum(codes + 1, 15), 4)
    assert case.blamed() == {DOWN}


@pytest.mark.parametrize("stored_as", PACKED)
@pytest.mark.parametrize(
    ("first", "second"),
    [("experts.0.", "experts.2."), ("experts.1.gate_proj", "experts.1.up_proj"), ("1.self_attn.k", "0.self_attn.k")],
)
def test_swapped_modules(make_case, stored_as, first, second):
    case = make_case(stored_as, "moe")
    case.checkpoint.swap(first, second)
    assert case.errors() == {"weights_differ"}
    assert all(first in f"{name}." or second in f"{name}." for name in case.blamed())


@pytest.mark.parametrize("stored_as", ["gptq", "packed"])
@pytest.mark.parametrize(
    ("where", "factor"),
    [
        (np.s_[:], 1.05), (np.s_[:], 0.95), (np.s_[:, 1], 1.06), (np.s_[32:64], 1.06), (np.s_[7], 1.2),
        (np.s_[7, 1], 1.4), (np.s_[7, 1], 0.5), (np.s_[7, 1], 1000), (np.s_[7, 1], 1e-3), (np.s_[7, 1], -1),
        (np.s_[:], -1),
    ],
)  # fmt: skip
def test_scales_off_by_a_factor(make_case, stored_as, where, factor):
    case = make_case(stored_as)
    scales_of(case)[where] *= factor
    assert case.blamed() == {DOWN}


@pytest.mark.parametrize(
    ("stored_as", "value"),
    [
        ("gptq", np.inf), ("gptq", np.nan), ("gptq", 0), ("packed", 1e-40), ("packed", 1e30), ("packed", -np.inf),
        ("nvfp4", 0x7F), ("nvfp4", 0), ("nvfp4", 0xF0),
    ],
)  # fmt: skip
def test_one_impossible_scale(make_case, stored_as, value):
    case = make_case(stored_as)
    scales_of(case)[-1, -1] = value
    report = case.audit()
    assert (report.findings[0].code, report.passed) == ("invalid_scale", False)
    assert "1 from row 127" in report.findings[0].message
    assert type(report).model_validate_json(report.model_dump_json()) == report


@pytest.mark.parametrize("exponent", [8, -8])
def test_one_fp8_scale_doubled_or_halved(make_case, exponent):
    case = make_case("nvfp4")
    row, number = np.unravel_index(scales_of(case).argmin(), scales_of(case).shape)
    scales_of(case)[row, number] = int(scales_of(case)[row, number]) + exponent
    assert case.errors() == {"weights_damaged"}


def test_a_grid_far_too_coarse_for_its_bits(make_case):
    case = make_case("gptq8")
    codes, scales = solve(case.weight_of(DOWN), 4, compensate=False)
    codes_of(case)[:], scales_of(case)[:] = pack(codes + 120, 8), scales
    assert case.errors() == {"weights_differ"}


@pytest.mark.parametrize("factor", [0, np.nan, np.inf, -1, 1.1, 0.5])
def test_wrong_global_scale(make_case, factor):
    case = make_case("nvfp4")
    case[f"{DOWN}.weight_global_scale"] *= factor
    assert case.blamed() == {DOWN}


def test_gate_and_up_with_unequal_global_scales_though_each_decodes(make_case):
    case = make_case("nvfp4", "moe")
    module = f"{LAYER}.mlp.experts.1.up_proj"
    case.store(module, nvfp4_parts(case.weight_of(module), global_scale=15_000))
    assert case.errors() == {"fused_mismatch"}


@pytest.mark.parametrize("value", [0, -500, np.nan, np.inf, 1e-36, 1e36, 1, 1e6])
def test_an_expert_with_an_absurd_input_scale(make_case, value):
    case = make_case("nvfp4", "moe")
    case[f"{LAYER}.mlp.experts.1.down_proj.input_global_scale"][0] = value
    assert case.errors() == {"invalid_input_scale"}


def test_modules_with_one_input_and_two_input_scales(make_case):
    case = make_case("nvfp4")
    case[f"{LAYER}.self_attn.k_proj.input_global_scale"] *= 2
    assert case.errors() == {"invalid_input_scale"}


@pytest.mark.parametrize(("stored_as", "ones"), [("gptq", 0x11111111), ("gptq8", 0x01010101)])
@pytest.mark.parametrize(("stored", "declared"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_zero_points_follow_the_declared_convention(make_case, stored_as, ones, stored, declared):
    case = make_case(stored_as)
    case.checkpoint.quantization["checkpoint_format"] = "gptq_v2" if declared == 2 else "gptq"
    for name, value in case.checkpoint.tensors.items():
        if name.endswith("qzeros") and stored == 2:
            value += ones
    assert ("invalid_zero_point" in case.errors()) == (stored != declared) == bool(case.errors())


def test_one_wrong_zero_point(make_case):
    case = make_case("gptq8")
    case[f"{DOWN}.qzeros"][2, 5] += 1
    assert "invalid_zero_point" in case.errors()


@pytest.mark.parametrize(
    "change", [lambda index: index[::-1], lambda index: index * 0, lambda index: index - 1, lambda index: index * 999]
)
def test_wrong_group_index(make_case, change):
    case = make_case()
    case[f"{DOWN}.g_idx"] = change(case[f"{DOWN}.g_idx"])
    assert "invalid_group_index" in case.errors()


def test_compressed_tensors_with_a_group_index_decode_and_are_flagged_for_vllm(make_case):
    case = make_case("packed")
    case.checkpoint.quantization["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    for module in [name.removesuffix(".weight_shape") for name in case.checkpoint.tensors if "weight_shape" in name]:
        weight = case.weight_of(module)
        order = np.random.default_rng(2).permutation(weight.shape[1])
        codes, case[f"{module}.weight_scale"] = solve(weight[:, order], 4)
        case[f"{module}.weight_packed"] = pack(codes[:, order.argsort()], 4)
        case[f"{module}.weight_g_idx"] = (order.argsort() // GROUP).astype(np.int32)
    assert case.codes() == (set(), {"vllm_unsupported"})


def test_two_bits_decode_and_are_flagged_for_vllm(make_case):
    assert make_case("gptq2").codes() == (set(), {"vllm_unsupported"})


@pytest.mark.parametrize(("stored_as", "bits"), [("gptq", 4), ("gptq8", 8)])
def test_plain_rounding_is_told_from_the_data(make_case, stored_as, bits):
    case = make_case(stored_as)
    case.store(DOWN, gptq_parts(case.weight_of(DOWN), bits, compensate=False))
    assert case.codes() == (set(), {"rounded_to_nearest"})
    assert case.audit().rounded_to_nearest == [DOWN]


@pytest.mark.parametrize("stored_as", ["gptq", "gptq8", "packed"])
def test_dead_rows_heavy_tails_and_giant_weights_are_not_damage(make_case, stored_as):
    case = make_case(stored_as)
    weight = np.random.default_rng(3).standard_t(3, (128, 256)) * 0.02
    weight[3], weight[4, :GROUP], weight[5, 0], weight[6] = 0, 0, 8, weight[6] * 1e-3
    case.source.tensors[f"{DOWN}.weight"] = bf16(weight)
    case.store(DOWN, FORMATS[stored_as][0](case.weight_of(DOWN)))
    assert case.errors() == set()


def test_error_that_a_massive_input_throws_along_a_row_is_not_damage(make_case):
    case = make_case()
    codes, _ = solve(case.weight_of(DOWN), 4)
    random = np.random.default_rng(4)
    moves = np.zeros(codes.shape)
    moves[:, 7], moves[5] = random.normal(0, 2.5, 128), random.normal(0, 4, 256)
    codes_of(case)[:] = pack((codes + moves.round()).clip(0, 15), 4)
    assert case.errors() == set()


def test_a_column_zeroed_for_want_of_input_is_a_warning(make_case):
    case = make_case()
    weight = case.weight_of(DOWN)
    weight[:, 0] = 0
    case.store(DOWN, gptq_parts(weight))
    assert case.codes() == (set(), {"dead_columns"})
