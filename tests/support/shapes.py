"""Model folders described by shapes alone, for tests that need no torch."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from app.core.model.anatomy import dissect
from app.core.model.folder import read_folder
from app.core.model.headers import Tensor, encode_header
from app.core.model.selection import select_modules

FULL_SIZE = Path(__file__).parents[3] / "shared" / "models"


def write_tensors(path, shapes, dtype="BF16", random_bytes=False):
    """`shapes` maps a name to a shape, or to (dtype, shape). Without `random_bytes` the data is a hole."""
    typed = {name: shape if isinstance(shape[0], str) else (dtype, shape) for name, shape in shapes.items()}
    tensors = {name: Tensor(kind, tuple(shape), path.name, 0) for name, (kind, shape) in typed.items()}
    size = sum(tensor.nbytes for tensor in tensors.values())
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(encode_header(tensors.items()))
        if random_bytes:
            file.write(random.Random(str(path)).randbytes(size))
        else:
            file.truncate(file.tell() + size)


def decoder_shapes(prefix="model.", hidden=256, inner=512, layers=2, experts=0, fused=False):
    shapes = {
        f"{prefix}embed_tokens.weight": [128, hidden],
        f"{prefix}norm.weight": [hidden],
        "lm_head.weight": [128, hidden],
    }
    for number in range(layers):
        layer = f"{prefix}layers.{number}."
        shapes[f"{layer}input_layernorm.weight"] = [hidden]
        for name, rows in (("q", hidden), ("k", hidden // 2), ("v", hidden // 2), ("o", hidden)):
            shapes[f"{layer}self_attn.{name}_proj.weight"] = [rows, hidden]
        if experts:
            shapes[f"{layer}mlp.gate.weight"] = [experts, hidden]
        if fused:
            shapes[f"{layer}mlp.experts.gate_up_proj"] = [experts, 2 * inner, hidden]
            shapes[f"{layer}mlp.experts.down_proj"] = [experts, hidden, inner]
            continue
        for block in [f"{layer}mlp.experts.{index}." for index in range(experts)] or [f"{layer}mlp."]:
            shapes |= {f"{block}{name}_proj.weight": [inner, hidden] for name in ("gate", "up")}
            shapes[f"{block}down_proj.weight"] = [hidden, inner]
    return shapes


def shaped_model(folder, model_type="llama", config=None, extra=None, without=None, random_bytes=False, **sizes):
    """A `qwen3_5` model is composite, with a vision tower and MTP; any other type is a bare decoder."""
    hidden = sizes.get("hidden", 256)
    text = {
        "model_type": model_type, "architectures": ["SomeForCausalLM"], "hidden_size": hidden,
        "num_hidden_layers": sizes.get("layers", 2), "num_attention_heads": 4, "num_key_value_heads": 2,
        "head_dim": hidden // 4, "max_position_embeddings": 4096, "tie_word_embeddings": False,
    }  # fmt: skip
    files = {"tokenizer.json": {"model": model_type}, "config.json": text | (config or {})}
    if model_type == "qwen3_5":
        shapes = decoder_shapes("model.language_model.", **sizes)
        shapes |= {"model.visual.blocks.0.attn.qkv.weight": [192, 64], "mtp.fc.weight": [hidden, 2 * hidden]}
        files["preprocessor_config.json"] = {"patch_size": 16}
        files["config.json"] = {
            "model_type": model_type, "architectures": ["Qwen3_5ForConditionalGeneration"], "image_token_id": 5,
            "text_config": text | {"model_type": "qwen3_5_text"}, "vision_config": {"num_heads": 2},
        } | (config or {})  # fmt: skip
    else:
        shapes = decoder_shapes(**sizes)
    shapes = {name: shape for name, shape in shapes.items() if not without or without not in name}
    write_tensors(folder / "model.safetensors", shapes | (extra or {}), random_bytes=random_bytes)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)


def gptq_shapes(build, prefix):
    """What a quantizer whose language model is under `prefix` would save for a fetched build."""
    source, shapes = dissect(read_folder(build.workspace.source)), {}
    for linear in select_modules(source, build.spec.modules).quantized:
        name, groups = prefix + linear.name.removeprefix(source.language_prefix), linear.columns // 128
        shapes[f"{name}.qweight"] = ("I32", [linear.columns // 8, linear.rows])
        shapes[f"{name}.scales"] = ("F16", [groups, linear.rows])
        shapes[f"{name}.qzeros"] = ("I32", [groups, linear.rows // 8])
        shapes[f"{name}.g_idx"] = ("I32", [linear.columns])
    return shapes


def full_size_model(name, folder):
    if not (FULL_SIZE / name).is_dir():
        pytest.skip("the full-size model shapes are not beside this checkout")
    subprocess.run([sys.executable, FULL_SIZE / "hollow.py", FULL_SIZE / name, folder], check=True)
    (folder / "tokenizer.json").write_text("{}")
    return str(folder)
