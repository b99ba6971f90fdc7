"""Checkpoints whose recipe moves weights on purpose: sound ones pass, and damaged ones still fail."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from app.core.audit.recipe import Recipe
from app.core.schemes.gptq import GptqInt
from app.core.spec import Gptq
from tests.audit import test_weights as faults
from tests.audit.checkpoints import GROUP, bf16, gptq_parts, pack, solve
from tests.audit.test_promise import promise_of

UP, DOWN = f"{faults.LAYER}.mlp.up_proj", faults.DOWN
CLIPPING = {"qep": False, "scale_search": True, "act_order": True}
DEFAULT = CLIPPING | {"qep": True, "qep_alpha": 0.5}
GPTAQ = {"gptaq": {"alpha": 0.25}}  # Unlike QEP, it reaches `down_proj`.


def shifted(weight, shrink=0.08, noise=0.12):
    """As QEP does: times a matrix near the identity."""
    width = weight.shape[1]
    mixing = np.random.default_rng(5).normal(0, noise / width**0.5, (width, width))
    return weight @ ((1 - shrink) * np.eye(width) + mixing)


def clipped(weight):
    groups = weight.reshape(len(weight), -1, GROUP)
    limits = np.abs(groups).max(axis=2, keepdims=True) * np.random.default_rng(6).uniform(0.7, 1, (len(weight), 1, 1))
    return groups.clip(-limits, limits).reshape(weight.shape)


def requantize(case, module, weight):
    case.store(module, gptq_parts(weight, case.checkpoint.quantization["bits"]))


@pytest.fixture
def declared(make_case):
    def make(meta, stored_as="gptq", kind="dense"):
        case = make_case(stored_as, kind)
        case.checkpoint.quantization["meta"] = meta
        return case

    return make


@pytest.fixture(params=["4-clipped", "8-clipped", "4-shifted", "8-shifted"])
def moved(request, declared):
    """A sound checkpoint in which `DOWN` was moved."""
    bits, how = request.param.split("-")
    case = declared(CLIPPING if how == "clipped" else GPTAQ, "gptq" if bits == "4" else "gptq8")
    weight = case.weight_of(DOWN)
    requantize(case, DOWN, clipped(weight if how == "clipped" else shifted(weight)))
    return case


def test_moved_weights_pass_only_when_the_recipe_is_declared(moved):
    assert moved.audit().findings == []
    config = moved.saved / "config.json"
    config.write_text(config.read_text().replace('"meta"', '"notes"'))
    assert (moved.blamed(), moved.audit().wider_limits) == ({DOWN}, None)


@pytest.mark.parametrize(
    ("meta", "options"),
    [
        ({"mse": 2.4, "gptaq": None, "foem": None}, ("mse",)),
        ({"mse": 0.0, "foem": {"alpha": 0, "beta": 0.2}}, ("foem",)),
        ({"v2": True}, ("v2",)),
        ({"mse": 0.0, "v2": False, "act_group_aware": True}, ()),
        ({"qep": "false", "qep_alpha": "much", "mse": [1]}, ()),
        ("qep", ()),
    ],
)
def test_declarations(meta, options):
    assert Recipe.declared_in({"meta": meta}, GptqInt(4)).options == options


@pytest.mark.parametrize(("stored_as", "limits"), [("gptq", (10, 10)), ("packed", (10, 10)), ("nvfp4", None)])
def test_the_report_says_which_limits_applied(declared, stored_as, limits):
    report = declared(DEFAULT, stored_as, "moe").audit()
    wider = report.wider_limits
    assert report.findings == []
    assert (wider and (wider.clipped_modules, wider.shifted_modules)) == limits


@pytest.mark.parametrize("meta", [DEFAULT, {"qep": True}])
def test_qep_excuses_neither_down_proj_nor_experts(declared, meta):
    case = declared(meta, kind="moe")
    spared = {"model.layers.0.mlp.down_proj", f"{faults.LAYER}.mlp.experts.1.up_proj"}
    for module in (*spared, "model.layers.0.mlp.up_proj"):
        requantize(case, module, shifted(case.weight_of(module), shrink=0.3))
    assert (case.blamed(), case.codes()[1]) == (spared, {"weights_doubtful"})


@pytest.mark.parametrize("factor", [2, 10, 100, 0.1])
@pytest.mark.parametrize("meta", [{}, DEFAULT])
def test_one_wrong_scale_is_found_in_a_row_of_only_two_groups(declared, meta, factor):
    case = declared(meta)
    case[f"{UP}.scales"][1, 5] *= factor
    assert case.blamed() == {UP}


def test_what_is_doubtful_in_one_module_is_an_error_in_most(declared):
    case = declared(DEFAULT)
    for name in [name for name in case.checkpoint.tensors if name.endswith(".scales") and "down_proj" not in name]:
        case[name] = case[name] * np.float16(0.72)
    assert case.errors() == {"weights_differ"}


@pytest.mark.parametrize(("alpha", "passed"), [(0.5, False), (1, True)])
def test_the_room_grows_with_alpha(declared, alpha, passed):
    case = declared(DEFAULT | {"qep_alpha": alpha})
    requantize(case, UP, shifted(case.weight_of(UP), shrink=0.5))
    assert case.audit().passed == passed


@pytest.mark.parametrize(
    ("planned", "meta", "errors"),
    [
        (DEFAULT, DEFAULT, set()),
        (DEFAULT, {}, {"plan_mismatch"}),
        (DEFAULT | {"qep_alpha": 0.6}, DEFAULT, {"plan_mismatch"}),
        ({}, DEFAULT, {"plan_mismatch", "weights_differ"}),
    ],
)
def test_a_job_goes_by_its_plan(declared, planned, meta, errors):
    case = declared(meta)
    requantize(case, UP, shifted(case.weight_of(UP)))
    assert case.errors(promise=replace(promise_of(case), method=Gptq(group_size=GROUP, **planned))) == errors


def rescale(where, factor, case):
    faults.scales_of(case)[where] *= factor


@pytest.mark.parametrize(
    "damage",
    [
        faults.zero_module, faults.zero_second_half, faults.swap_halves, faults.swap_two_rows, faults.zero_one_group,
        faults.swap_two_words_in_every_row, faults.reverse_bytes, faults.swap_nibbles, faults.shift_scales_by_a_group,
        *(
            functools.partial(rescale, where, factor)
            for where, factors in [
                (np.s_[:], (0.5, 1.5, -1)), (np.s_[:, 1], (0.25, 2.2)), (np.s_[32:64], (0.25, 2.2)),
                (np.s_[7], (0.25, 2.2)), (np.s_[7, 1], (1e-3, 0.25, 2.2, 1000, -1)),
            ]
            for factor in factors
        ),
    ],
)  # fmt: skip
def test_damage_is_still_an_error(moved, damage):
    damage(moved)
    assert moved.blamed() == {DOWN}


@pytest.mark.parametrize("factor", [0.85, 1.12])
def test_a_slightly_rescaled_expert(declared, factor):
    case = declared(DEFAULT, kind="moe")
    expert = f"{faults.LAYER}.mlp.experts.1.up_proj"
    case[f"{expert}.scales"] *= factor
    assert case.blamed() == {expert}


def test_a_module_that_is_nearly_all_clipped_outliers_is_no_error(declared):
    case = declared(CLIPPING)
    weight = case.weight_of(DOWN)
    weight[:, ::GROUP] = 0.5
    case.source.tensors[f"{DOWN}.weight"] = bf16(weight)
    requantize(case, DOWN, weight.clip(max=0.35))
    assert case.errors() == set()


def test_swapped_experts(declared):
    case = declared(DEFAULT, kind="moe")
    case.checkpoint.swap("experts.0.", "experts.2.")
    assert (case.errors(), len(case.blamed())) == ({"weights_differ"}, 6)


@pytest.mark.parametrize("where", [np.s_[5], np.s_[5, :GROUP], np.s_[:, 8:16]], ids=["row", "group", "word"])
def test_zeroed_weights(declared, where):
    case = declared(GPTAQ)
    codes, _ = solve(case.weight_of(DOWN), 4)
    codes[where] = 8
    faults.codes_of(case)[:] = pack(codes, 4)
    assert case.errors() == {"weights_damaged"}


@pytest.mark.parametrize("bits", [4, 8])
def test_codes_one_level_off(declared, bits):
    case = declared(GPTAQ, "gptq" if bits == 4 else "gptq8")
    codes, _ = solve(case.weight_of(DOWN), bits)
    faults.codes_of(case)[:] = pack(np.maximum(codes, 1) - 1, bits)
    assert case.errors() == {"weights_differ"}


def test_a_grid_far_too_coarse_for_its_bits(declared):
    case = declared(GPTAQ, "gptq8")
    codes, scales = solve(case.weight_of(DOWN), 4)
    faults.codes_of(case)[:], faults.scales_of(case)[:] = pack(codes + 120, 8), scales
    assert case.errors() == {"weights_differ"}


@pytest.mark.parametrize(
    ("meta", "codes"), [(CLIPPING, ({"weights_damaged"}, set())), (GPTAQ, (set(), {"weights_doubtful"}))]
)
def test_one_unrelated_group_is_only_doubtful_after_a_shift(declared, meta, codes):
    case = declared(meta)
    faults.copy_one_group(case)
    assert case.codes() == codes


@pytest.mark.parametrize("stored_as", ["gptq", "gptq8"])
def test_what_a_massive_input_does_under_qep_is_no_error(declared, stored_as):
    case = declared(DEFAULT, stored_as)
    random = np.random.default_rng(7)
    weight = shifted(case.weight_of(UP))
    weight[:, :GROUP] *= 0.5
    weight[:, 70] += random.normal(0, 0.1, len(weight))
    weight[5] += random.normal(0, 0.1, weight.shape[1])
    weight[9, 80] = 3
    requantize(case, UP, weight)
    assert case.codes() == (set(), {"weights_doubtful"})
