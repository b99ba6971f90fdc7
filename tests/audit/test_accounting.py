"""Every tensor is accounted for, under the right name, and the folder is whole."""

import json

import numpy as np
import pytest

from app.core.audit.run import audit
from tests.audit.checkpoints import bf16, floats, gptq_parts, source_model, unfused, write_shard

INDEX = "model.safetensors.index.json"
DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(
    ("stored_as", "kind", "lost"),
    [
        ("gptq", "vlm", "mtp."), ("gptq", "vlm", "visual."), ("gptq", "dense", "q_proj.bias"),
        ("gptq", "dense", "lm_head"), ("gptq", "dense", "layers.1."), ("gptq", "dense", f"{DOWN}.g_idx"),
        ("gptq", "moe", "experts.2."), ("packed", "dense", f"{DOWN}.weight_shape"),
        ("nvfp4", "moe", "experts.1.down_proj.input_global_scale"), ("nvfp4", "moe", "experts.0.up_proj.weight_scale"),
    ],
)  # fmt: skip
def test_lost_tensors(make_case, stored_as, kind, lost):
    case = make_case(stored_as, kind)
    case.checkpoint.drop(lost)
    assert case.errors() == {"missing_tensor"}
    assert all(lost in name for finding in case.audit().findings for name in finding.tensors)


@pytest.mark.parametrize(
    "name", ["optimizer.step", f"{DOWN}.weight", f"{DOWN}.bias", f"{DOWN}.input_scale", "model.layers.9.mlp.x.qweight"]
)
def test_extra_tensors(make_case, name):
    case = make_case()
    case[name] = bf16(np.ones(128))
    assert [(finding.code, finding.tensors) for finding in case.audit().findings] == [("unexpected_tensor", [name])]


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("moe", "experts.1.gate_proj", "experts.1.w1"),
        ("moe", ".experts.", ".experts.experts."),
        ("vlm", "model.language_model.", "model.language_model.language_model."),
        ("vlm", "model.visual.", "model.language_model.visual."),
    ],
)
def test_names_that_no_loader_knows(make_case, kind, old, new):
    case = make_case("nvfp4", kind)
    case.checkpoint.rename(old, new)
    assert case.errors() >= {"missing_tensor", "unexpected_tensor"}


@pytest.mark.parametrize(
    "name", ["mtp.fc.weight", "lm_head.weight", "model.language_model.layers.0.self_attn.q_proj.bias"]
)
def test_one_flipped_bit_in_an_untouched_tensor(make_case, name):
    case = make_case(kind="vlm")
    case[name].reshape(-1)[-1] ^= 1
    (finding,) = case.audit().findings
    assert (finding.code, finding.severity, finding.tensors) == ("tensor_changed", "error", [name])
    assert f"element {case[name].size - 1:,}" in finding.message


@pytest.mark.parametrize(
    "change", [lambda value: value[:-1], lambda value: value.reshape(128, -1), lambda value: value.astype(np.int8)]
)
def test_an_untouched_tensor_of_another_shape_or_type(make_case, change):
    case = make_case()
    case["lm_head.weight"] = change(case["lm_head.weight"])
    assert case.errors() == {"tensor_changed"}


def test_casts_are_warnings(make_case):
    case = make_case()
    case["model.norm.weight"] = bf16(case["model.norm.weight"])
    case["lm_head.weight"] = floats(case["lm_head.weight"]).astype(np.float16)
    assert case.codes() == (set(), {"tensor_cast"})


def test_a_cast_hides_no_change(make_case):
    case = make_case()
    case["model.norm.weight"] = bf16(case["model.norm.weight"])
    case["model.norm.weight"][5] += 1
    assert case.errors() == {"tensor_changed"}


@pytest.mark.parametrize("equal", [True, False])
@pytest.mark.parametrize("without_head", ["source", "checkpoint"])
def test_a_tied_head_may_come_or_go_if_it_equals_the_embeddings(make_case, without_head, equal):
    case = make_case()
    for model in (case.source, case.checkpoint):
        model.config["tie_word_embeddings"] = True
        if equal:
            model.tensors["lm_head.weight"] = model.tensors["model.embed_tokens.weight"]
    getattr(case, without_head).drop("lm_head")
    assert case.codes() == (set() if equal else {"tensor_changed"}, {"redundant_tensor"})


def test_a_quantized_head(make_case):
    case = make_case()
    case.store("lm_head", gptq_parts(case.weight_of("lm_head")))
    case.checkpoint.quantization["lm_head"] = True
    assert case.audit().findings == []
    assert "lm_head" in case.audit().module_errors


@pytest.mark.parametrize("fused", ["source", "checkpoint"])
@pytest.mark.parametrize("swapped", [False, True])
def test_plain_experts_are_compared_across_layouts(make_case, fused, swapped):
    case = make_case("packed", "moe")
    case.checkpoint.quantization["ignore"].append("re:.*experts.*")
    case.leave_plain("experts")
    if fused == "checkpoint":
        case.checkpoint.drop("experts")
        case.checkpoint.tensors |= {name: value for name, value in case.source.tensors.items() if "experts" in name}
        case.source.tensors = unfused(case.source.tensors)
    if swapped:
        (case.source if fused == "checkpoint" else case.checkpoint).swap("experts.2.gate_proj", "experts.2.up_proj")
    assert case.errors() == ({"tensor_changed"} if swapped else set())


def as_text_only(model):
    model.drop("visual")
    model.drop("mtp")
    del model.files["preprocessor_config.json"]
    text = model.config["text_config"] | {"architectures": ["Qwen3_5ForCausalLM"]}
    model.files["config.json"] = text | {"quantization_config": model.quantization}


def as_wrapped(model):
    wrapper = source_model("vlm")
    inherited = {key: model.config[key] for key in ("tie_word_embeddings", "torch_dtype")}
    model.rename("model.", "model.language_model.")
    model.files |= {"preprocessor_config.json": wrapper.files["preprocessor_config.json"]}
    model.files["config.json"] = wrapper.config | inherited | {"quantization_config": model.quantization}
    return wrapper


@pytest.mark.parametrize("stored_as", ["gptq", "nvfp4"])
def test_the_language_model_alone(make_case, stored_as):
    case = make_case(stored_as, "vlm")
    as_text_only(case.checkpoint)
    case.checkpoint.rename("model.language_model.", "model.")
    assert (case.audit().findings, case.audit().namespace) == ([], "text")


def test_a_text_only_config_over_composite_names(make_case):
    case = make_case(kind="vlm")
    as_text_only(case.checkpoint)
    assert "namespace_mismatch" in case.errors()


def test_a_composite_config_over_text_only_names(make_case):
    case = make_case(kind="vlm")
    case.checkpoint.rename("model.language_model.", "model.")
    assert "namespace_mismatch" in case.errors()


def test_a_wrapper_with_no_vision_weights(make_case):
    case = make_case(kind="text")
    as_wrapped(case.checkpoint)
    assert (case.codes(), case.audit().namespace) == ((set(), {"no_vision_weights"}), "wrapped")


@pytest.mark.parametrize("damaged", [False, True])
def test_lent_tensors_are_compared_when_the_lender_is_named(make_case, tmp_path, damaged):
    case = make_case(kind="text")
    wrapper = as_wrapped(case.checkpoint)
    lender = wrapper.save(tmp_path / "wrapper")
    case.checkpoint.tensors |= {name: value for name, value in wrapper.tensors.items() if "visual" in name}
    case["mtp.fc.weight"] = wrapper.tensors["mtp.fc.weight"] ^ np.uint16(damaged)
    assert case.codes() == (set(), {"unverified_tensor"})
    assert case.codes(wrapper=lender) == ({"tensor_changed"} if damaged else set(), set())


def edit_index(change):
    def edit(folder):
        index = json.loads((folder / INDEX).read_text())
        change(index["weight_map"])
        (folder / INDEX).write_text(json.dumps(index))

    return edit


def edit_shard(change):
    return lambda folder: (path := folder / "model-1.safetensors").write_bytes(change(path.read_bytes()))


def add_shard(folder):
    write_shard(folder / "model-3.safetensors", {"model.norm.weight": bf16(np.ones(128))})


def add_listed_shard(folder):
    add_shard(folder)
    edit_index(lambda listed: listed.update({"model.norm.weight": "model-3.safetensors"}))(folder)


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (edit_shard(lambda data: data[:-1]), "unreadable_checkpoint"),
        (edit_shard(lambda data: data + b"0"), "unreadable_checkpoint"),
        (edit_shard(lambda data: b""), "unreadable_checkpoint"),
        (edit_shard(lambda data: data.replace(b"{", b"[", 1)), "unreadable_checkpoint"),
        (lambda folder: (folder / "model-2.safetensors").unlink(), "unreadable_checkpoint"),
        (lambda folder: (folder / INDEX).unlink(), "unreadable_checkpoint"),
        (lambda folder: (folder / "config.json").write_text("{"), "unreadable_checkpoint"),
        (lambda folder: folder.rename(folder.with_name("elsewhere")), "unreadable_checkpoint"),
        (add_listed_shard, "unreadable_checkpoint"),
        (add_shard, "leftover_file"),
        (lambda folder: (folder / "pytorch_model.bin").write_text("old"), "leftover_file"),
        (edit_index(lambda listed: listed.pop("lm_head.weight")), "index_mismatch"),
        (edit_index(lambda listed: listed.update({"gone.weight": "model-1.safetensors"})), "index_mismatch"),
        (edit_index(lambda listed: listed.update({"lm_head.weight": "model-1.safetensors"})), "index_mismatch"),
    ],
)
def test_a_broken_folder_is_a_finding(make_case, damage, code):
    case = make_case()
    damage(case.saved)
    assert case.errors() == {code}


def test_a_stale_total_size_is_a_warning(make_case):
    case = make_case()
    index = json.loads((case.saved / INDEX).read_text())
    (case.saved / INDEX).write_text(json.dumps(index | {"metadata": {"total_size": 5}}))
    assert case.codes() == (set(), {"index_size"})


def test_folders_given_the_wrong_way_round_or_twice(make_case, tmp_path):
    checkpoint, source = make_case().saved, tmp_path / "source"
    assert [finding.code for finding in audit(source, checkpoint).findings] == ["unreadable_source"]
    assert [finding.code for finding in audit(source, source).findings] == ["not_quantized"]
