"""The config and the files beside the weights: real harm is an error, a library's habit a warning."""

import pytest

from tests.audit.checkpoints import TEMPLATE

BOS = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "a"}}, {"Sequence": {"id": "A"}}]}


@pytest.mark.parametrize(
    "change",
    [
        {"rope_theta": 500000.0},
        {"rope_parameters": {"rope_theta": 500000.0}},
        {"rope_scaling": {"type": "yarn", "factor": 4}},
        {"eos_token_id": 1},
        {"eos_token_id": None},
        {"num_hidden_layers": 1},
        {"rms_norm_eps": 1e-5},
        {"tie_word_embeddings": True},
        {"model_type": "mistral"},
        {"architectures": ["LlamaModel"]},
        {"torch_dtype": "int8"},
        {"hidden_act": "relu"},
        {"head_dim": 7},
        {"num_key_value_heads": 1},
        {"attention_bias": True},
        {"partial_rotary_factor": 0.5},
        {"sliding_window": 16},
        {"final_logit_softcapping": 1.0},
        {"is_causal": False},
        {"auto_map": {"AutoConfig": "own.Config"}},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["dense", "vlm"])
def test_config_values_that_drifted(make_case, kind, change):
    case = make_case(kind=kind)
    nested = kind == "vlm" and "architectures" not in change
    (case.checkpoint.config["text_config"] if nested else case.checkpoint.config).update(change)
    assert case.errors() == {"config_changed"}


def test_a_config_value_that_was_dropped(make_case):
    case = make_case()
    del case.checkpoint.config["rope_theta"]
    assert case.errors() == {"config_changed"}


@pytest.mark.parametrize(
    ("dropped", "added", "harmful"),
    [
        ({"norm_topk_prob": True}, {}, True),
        ({"norm_topk_prob": False}, {}, False),
        ({"expert_selection_fn": "sigmoid"}, {}, True),
        ({"routed_scaling_factor": 2.5}, {}, True),
        ({"use_qk_norm": True}, {}, True),
        ({"first_k_dense_replace": 1}, {}, True),
        ({"first_k_dense_replace": 1}, {"mlp_layer_types": ["dense", "sparse"]}, False),
        ({"num_beams": 1, "no_repeat_ngram_size": 0, "top_k": 50}, {"sliding_window": 4096}, False),
        ({}, {"vision_config": {"rope_parameters": {"rope_type": "axial"}}}, False),
    ],
    ids=str,
)
def test_a_config_may_lose_only_what_changes_nothing(make_case, dropped, added, harmful):
    case = make_case(kind="moe")
    case.source.config.update(dropped)
    case.checkpoint.config.update(added)
    assert case.errors() == ({"config_changed"} if harmful else set())


def test_a_config_in_newer_spelling_with_defaults_added(make_case):
    case = make_case()
    config = case.checkpoint.config
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    config |= {"dtype": config.pop("torch_dtype"), "head_dim": 64, "use_cache": False}
    del config["rope_scaling"]
    assert case.codes() == (set(), {"config_rewritten"})


@pytest.mark.parametrize(
    "name", ["preprocessor_config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"]
)
def test_a_needed_file_is_missing(make_case, name):
    case = make_case(kind="vlm")
    del case.checkpoint.files[name]
    assert case.errors() == {"missing_file"}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tokenizer.json", {"model": {"vocab": {"a": 1, "b": 0, "</s>": 2, "ab": 3}, "merges": ["a b"]}}),
        ("tokenizer.json", {"model": {"vocab": {"a": 0, "b": 1, "</s>": 2, "ab": 3}, "merges": []}}),
        ("tokenizer.json", {"added_tokens": [{"id": 4, "content": "<pad>"}]}),
        ("tokenizer.json", {"post_processor": BOS}),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
        ("tokenizer.json", {"pre_tokenizer": {"type": "ByteLevel"}}),
        ("tokenizer.json", {"decoder": {"type": "Fuse"}}),
        ("tokenizer.json", "{"),
        ("LICENSE", "All rights reserved."),
        ("tokenizer_config.json", {"add_eos_token": True}),
        ("generation_config.json", {"suppress_tokens": [2]}),
        ("preprocessor_config.json", {"do_normalize": False}),
        ("vocab.json", {"a": 1}),
        ("tokenizer_config.json", {"eos_token": "a"}),
        ("tokenizer_config.json", {"chat_template": "{{ messages }}"}),
        ("chat_template.jinja", "{{ messages }}"),
        ("generation_config.json", {"eos_token_id": 2}),
        ("generation_config.json", {"temperature": 1.0}),
        ("generation_config.json", {"max_new_tokens": 1}),
        ("preprocessor_config.json", {"patch_size": 14}),
    ],
)
def test_a_file_that_means_something_else(make_case, name, change):
    case = make_case(kind="vlm")
    files = case.checkpoint.files
    files[name] = change if isinstance(change, str) else files[name] | change
    assert case.errors() == {"file_changed"}


@pytest.mark.parametrize(
    ("name", "before", "after", "errors"),
    [
        ("preprocessor_config.json", {"max_pixels": 784}, {"max_pixels": 9}, {"file_changed"}),
        ("preprocessor_config.json", {"max_pixels": 784}, {"size": {"longest_edge": 9}}, {"file_changed"}),
        ("preprocessor_config.json", {"size": {"max_pixels": 784}}, {"size": {"longest_edge": 784}}, set()),
        ("tokenizer_config.json", *({"added_tokens_decoder": {"2": {"content": t}}} for t in "ab"), {"file_changed"}),
    ],
)
def test_settings_are_compared_across_spellings(make_case, name, before, after, errors):
    case = make_case(kind="vlm")
    case.source.files[name] |= before
    case.checkpoint.files[name] |= after
    assert case.errors() == errors


@pytest.mark.parametrize(("lost", "errors"), [("own", {"missing_file"}), ("helper", {"missing_file"}), ("demo", set())])
def test_code_is_needed_if_anything_imports_it(make_case, lost, errors):
    case = make_case()
    for model in (case.source, case.checkpoint):
        model.files["tokenizer_config.json"]["auto_map"] = {"AutoTokenizer": ["own.Tokenizer", None]}
        model.files |= {"own.py": "from .helper import split", "helper.py": "", "demo.py": ""}
    del case.checkpoint.files[f"{lost}.py"]
    assert case.errors() == errors


def test_a_lost_chat_template(make_case):
    case = make_case()
    del case.checkpoint.files["tokenizer_config.json"]["chat_template"]
    assert case.errors() == {"missing_file"}


def test_the_libraries_habits_are_warnings(make_case):
    case = make_case(kind="vlm")
    files = case.checkpoint.files
    del files["LICENSE"], files["vocab.json"], files["tokenizer_config.json"]["chat_template"]
    files["chat_template.jinja"] = TEMPLATE
    files["tokenizer.json"]["model"]["merges"] = [["a", "b"]]
    files["generation_config.json"]["do_sample"] = True
    files["processor_config.json"] = {"image_processor": files.pop("preprocessor_config.json") | {"resample": 3}}
    assert case.codes() == (set(), {"file_rewritten"})
