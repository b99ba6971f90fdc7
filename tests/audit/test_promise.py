"""A job's checkpoint is also held against its plan, and gets no benefit of the doubt."""

from dataclasses import replace

import pytest

from app.core.audit.promise import Promise
from app.core.model.naming import Namespace
from app.core.spec import Gptq, Nvfp4
from tests.audit.checkpoints import GROUP, bf16


def promise_of(case):
    modules = frozenset(name.rpartition(".")[0] for name in case.checkpoint.tensors if name.endswith("qweight"))
    size = sum(value.nbytes for value in case.checkpoint.tensors.values())
    return Promise(modules, len(modules), "gptq", Gptq(group_size=GROUP), Namespace.SOURCE, size)


def test_a_kept_promise_passes_and_lists_the_quantizers_own_fallbacks(make_case):
    case = make_case()
    module = "model.layers.0.mlp.up_proj"
    report = case.audit(promise=replace(promise_of(case), rounded_to_nearest=(module,)))
    assert (report.passed, report.rounded_to_nearest) == (True, [module])


@pytest.mark.parametrize(
    "change",
    [
        {"method": Gptq(bits=8, group_size=GROUP)},
        {"method": Gptq(group_size=128)},
        {"format": "pack-quantized"},
        {"format": "nvfp4-pack-quantized", "method": Nvfp4(type="nvfp4")},
        {"namespace": Namespace.WRAPPED},
        {"output_bytes": 10**6},
        {"module_count": 96},
        {"modules": frozenset({"model.layers.0.mlp.up_proj"})},
    ],
)
def test_a_sound_checkpoint_of_another_plan(make_case, change):
    case = make_case()
    assert case.errors(promise=replace(promise_of(case), **change)) == {"plan_mismatch"}


def test_a_composite_source_keeps_its_names_in_the_full_wrapper(make_case):
    case = make_case(kind="vlm")
    assert case.errors(promise=replace(promise_of(case), namespace=Namespace.WRAPPED)) == set()


def test_experts_that_ended_up_excluded(make_case):
    case = make_case(kind="moe")
    promise = promise_of(case)
    case.leave_plain("experts")
    case.checkpoint.quantization["dynamic"] = {"-:.*experts": {}}
    assert (case.errors(), case.errors(promise=promise)) == (set(), {"plan_mismatch"})


def test_habits_are_errors_in_a_job(make_case):
    case = make_case()
    del case.checkpoint.files["LICENSE"]
    case["model.norm.weight"] = bf16(case["model.norm.weight"])
    assert case.errors(promise=promise_of(case)) == {"file_rewritten", "tensor_cast"}
