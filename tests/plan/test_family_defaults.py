"""Where a config is silent, the plan and the audit must assume what transformers does."""

import json
from pathlib import Path

import pytest

from app.core.families import FAMILIES
from app.core.model.anatomy import dissect
from app.core.model.dimensions import dimensions_of
from app.core.model.folder import read_folder
from tests.support.shapes import shaped_model
from tests.support.steps import plan_of

TEXT_TYPES = {family.model_types[-1]: family for family in FAMILIES if family.name != "SmolVLM"}


def silent_model(folder, model_type, omitted, **sizes):
    config = Path(shaped_model(folder, model_type, **sizes), "config.json")
    config.write_text(
        json.dumps({key: value for key, value in json.loads(config.read_text()).items() if key not in omitted})
    )
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("model_type", TEXT_TYPES)
def test_defaults_are_those_of_the_class(model_type):
    from transformers import AutoConfig

    real = AutoConfig.for_model(model_type).to_dict()
    real |= real["rope_parameters"]
    ours = {key: value or None for key, value in TEXT_TYPES[model_type].config_defaults.items() if key in real}
    assert ours == {key: real[key] or None for key in ours}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text"])
def test_windows_fall_on_the_layers_that_the_class_gives_them(tmp_path, model_type):
    from transformers import AutoConfig

    source = dissect(read_folder(silent_model(tmp_path, model_type, (), layers=12)))
    assert list(dimensions_of(source).layer_types) == AutoConfig.from_pretrained(tmp_path).layer_types


def test_gemma_3_as_published_states_no_heads(tmp_path):
    omitted = ("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings")
    model = silent_model(tmp_path, "gemma3_text", omitted, hidden=2048, layers=6)
    plan = plan_of({"model": str(model), "serve": {"max_model_len": 131_072}})
    assert (plan.problems, plan.tensor_parallel_sizes) == ([], [1, 2, 4])
    assert plan.serving.kv_cache_bytes == 2 * 4 * 256 * 2 * (131_072 + 5 * (4096 + 4096 + 64))


@pytest.mark.parametrize(("model_type", "problems"), [("llama", ["missing_weights"]), ("gemma", [])])
def test_a_model_needs_a_head_unless_its_class_ties_one(tmp_path, model_type, problems):
    model = silent_model(tmp_path, model_type, ["tie_word_embeddings"], without="lm_head")
    assert [problem.code for problem in plan_of({"model": str(model)}).problems] == problems
