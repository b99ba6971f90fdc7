"""The export on made-up bytes. Real quantizers' output goes through it in tests/builds."""

import json
import re
from pathlib import Path

import pytest

from app.core.model.folder import read_folder
from tests.support.shapes import gptq_shapes, shaped_model, write_tensors
from tests.support.steps import Build, tensor_bytes
from workers.steps.catalog import EXPORT, FETCH
from workers.steps.export.shards import Entry, write_shards


def packed_build(folder, spec, leave_out="nothing"):
    """A workspace after a quantizer that uses a namespace of its own."""
    build = Build.of({"backend": "gptqmodel", **spec}, folder).run(FETCH)
    shapes = {name: shape for name, shape in gptq_shapes(build, "base.model.").items() if leave_out not in name}
    write_tensors(build.workspace.packed / "model.safetensors", shapes, random_bytes=True)
    return build


def exported(folder, spec):
    build = packed_build(folder, spec)
    packed = tensor_bytes(build.workspace.packed)
    build.run(EXPORT)
    files, saved = read_folder(build.workspace.checkpoint), tensor_bytes(build.workspace.checkpoint)
    assert files.tensor_bytes == build.plan.estimate.output_bytes
    assert set(packed.values()) <= set(saved.values())
    return files, saved, build


def test_native_keeps_names_config_and_bytes(tmp_path):
    source = Path(shaped_model(tmp_path / "source", "qwen3_5", random_bytes=True))
    (source / "LICENSE").write_bytes(b"terms\r\n")
    (source / "training_args.bin").write_bytes(b"a pickle")
    files, saved, build = exported(tmp_path / "work", {"model": str(source), "modules": {"preset": "mlp_only"}})

    untouched = {name: data for name, data in tensor_bytes(source).items() if ".mlp." not in name}
    assert {name: saved[name] for name in untouched} == untouched
    assert "model.language_model.layers.1.mlp.up_proj.qweight" in saved
    rules = files.config.pop("quantization_config")["dynamic"]
    assert files.config == json.loads((source / "config.json").read_text())
    assert (build.workspace.checkpoint / "LICENSE").read_bytes() == b"terms\r\n"
    assert "training_args.bin" not in files.sizes

    def excluded(name):
        return any(re.match(rule.removeprefix("-:"), name) for rule in rules)

    assert excluded("language_model.model.layers.0.self_attn.qkv_proj")  # vLLM's name.
    assert excluded("model.language_model.layers.0.self_attn.k_proj")
    assert excluded("visual.blocks.0.attn.qkv")
    assert excluded("mtp.fc")
    assert not excluded("language_model.model.layers.0.mlp.gate_up_proj")


def test_text_only_is_the_language_model_alone(tmp_path):
    source = shaped_model(tmp_path / "source", "qwen3_5")
    files, saved, _ = exported(tmp_path / "work", {"model": source, "modules": {"text_only": True}})
    assert {name.partition(".layers.")[0] for name in saved} == {
        "model", "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight",
    }  # fmt: skip
    assert (files.model_type, files.config["architectures"]) == ("qwen3_5_text", ["Qwen3_5ForCausalLM"])
    assert "preprocessor_config.json" not in files.sizes


@pytest.mark.parametrize("lend", [False, True])
def test_full_wrapper_around_a_text_only_source(tmp_path, lend):
    source = Path(shaped_model(tmp_path / "source", "qwen3_5_text", random_bytes=True))
    wrapper = Path(shaped_model(tmp_path / "wrapper", "qwen3_5", random_bytes=True))
    before = (source / "config.json").read_bytes()
    spec = {"model": str(source), "save_format": "full_wrapper", "wrapper_from": str(wrapper) if lend else None}
    files, saved, build = exported(tmp_path / "work", spec)

    assert (files.model_type, files.config["architectures"]) == ("qwen3_5", ["Qwen3_5ForConditionalGeneration"])
    assert files.text_config["model_type"] == "qwen3_5_text"
    assert saved["model.language_model.embed_tokens.weight"] == tensor_bytes(source)["model.embed_tokens.weight"]
    assert saved["lm_head.weight"] == tensor_bytes(source)["lm_head.weight"]
    lent = {name: data for name, data in tensor_bytes(wrapper).items() if name.startswith(("model.visual.", "mtp."))}
    others = {name: data for name, data in saved.items() if not name.startswith(("model.language_model.", "lm_head."))}
    assert others == (lent if lend else {})
    assert build.plan.output.language_model_only is not lend
    assert "preprocessor_config.json" in files.sizes
    assert (build.workspace.checkpoint / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert (source / "config.json").read_bytes() == before


def test_a_half_quantized_model_is_not_exported(tmp_path):
    spec = {"model": shaped_model(tmp_path / "source")}
    error = packed_build(tmp_path / "work", spec, leave_out="layers.1.mlp.up_proj").try_step(EXPORT).error
    assert (error.code, "model.layers.1.mlp.up_proj" in error.message) == ("quantizer_mismatch", True)


def test_a_folder_that_changed_since_the_plan_is_refused(tmp_path):
    build = Build.of({"model": shaped_model(tmp_path / "source")}, tmp_path / "work")
    shaped_model(tmp_path / "source", layers=3)
    assert build.try_step(FETCH).error.code == "model_changed"


def test_shards_are_bounded_indexed_and_aligned(tmp_path):
    source = Path(shaped_model(tmp_path / "source", extra={"a": ("U8", [3]), "b": ("F32", [5])}, random_bytes=True))
    entries = [Entry(name, source, tensor) for name, tensor in read_folder(source).tensors.items()]
    (tmp_path / "config.json").write_text("{}")
    write_shards(entries, tmp_path, lambda done, total: None, shard_bytes=600_000)

    files = read_folder(tmp_path)
    assert len(files.weight_files) > 3
    assert all(files.sizes[name] < 602_000 for name in files.weight_files)
    assert files.tensors["b"].start % 4 == 0
    assert tensor_bytes(tmp_path) == tensor_bytes(source)
