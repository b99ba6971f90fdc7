from pathlib import Path

import pytest

from app.core.model.anatomy import Role, dissect
from app.core.model.folder import read_folder
from app.core.model.selection import select_modules
from app.core.spec.recipe import Modules
from tests.support.shapes import shaped_model
from tests.support.steps import plan_of
from tests.support.tiny_models import CONFIGS, tiny_model


@pytest.mark.parametrize(
    ("pattern", "ignored"),
    [
        ("down_proj", 12),
        ("layers.1", 7),  # Not layers 10 and 11.
        ("model.layers.1.self_attn", 4),  # As the text-only model spells it.
        ("model.language_model.layers.1?.mlp.*", 6),
        (r"re:.*\.(q|k|v)_proj$", 36),
        ("lm_head", 0),
        ("re:.*visual.*", 0),
    ],
)
def test_ignore_patterns(tmp_path, pattern, ignored):
    source = dissect(read_folder(Path(shaped_model(tmp_path, "qwen3_5", layers=12))))
    selection = select_modules(source, Modules(ignore=[pattern]))
    assert (len(selection.ignored), len(selection.quantized), selection.problems) == (ignored, 84 - ignored, [])


def test_fused_experts_count_one_by_one(tmp_path):
    plans = [
        plan_of({"model": shaped_model(tmp_path / str(fused), "qwen3_moe", experts=4, fused=fused), "method": "nvfp4"})
        for fused in (False, True)
    ]
    assert [plan.modules.quantized for plan in plans] == [2 * (4 + 4 * 3)] * 2
    assert plans[0].estimate.output_bytes == plans[1].estimate.output_bytes


@pytest.mark.slow
@pytest.mark.parametrize("model_type", CONFIGS)
def test_every_tensor_of_a_real_architecture_is_recognised(model_type):
    folder = tiny_model(model_type)
    source, plan = dissect(read_folder(folder)), plan_of({"model": str(folder)})
    assert source.tensors_of(Role.UNRECOGNISED) == []
    assert plan.problems == []
    assert sum(group.parameters for group in plan.modules.groups) == plan.source.parameters
    assert bool(source.tensors_of(Role.ROUTERS)) == bool(plan.source.experts)
    assert plan.source.experts == {"cohere2_moe": 8}.get(
        model_type, 4 * ("moe" in model_type or model_type == "mixtral")
    )
