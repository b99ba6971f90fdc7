"""Small sources and sound checkpoints of them, made with NumPy alone, for tests to break."""

import copy
import functools
import json
import re
from dataclasses import dataclass

import numpy as np

from app.core.audit.run import audit
from app.core.model.headers import Tensor, encode_header

HIDDEN, INNER, GROUP, EXPERTS = 128, 256, 64, 3
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8 = np.array([(code & 7) * 2.0**-9 if code < 8 else (8 + code % 8) * 2.0 ** (code // 8 - 10) for code in range(127)])
# NumPy has neither BF16 nor FP8, so these tests hold their bits as uint16 and, in `weight_scale`, uint8.
DTYPES = {"uint16": "BF16", "float16": "F16", "float32": "F32", "int32": "I32", "int64": "I64", "int8": "I8"}
PROJECTION = re.compile(r"layers\.\d+\..*_proj\.weight$")
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def bf16(values):
    bits = np.asarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def floats(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def pack(fields, bits):
    """Along the last axis, lowest bits first."""
    stream = np.unpackbits(fields.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    packed = np.packbits(stream.reshape(len(fields), -1), axis=-1, bitorder="little")
    return np.ascontiguousarray(packed).view(np.int32)


def write_shard(path, tensors):
    def dtype(name, value):
        return DTYPES.get(value.dtype.name) or ("F8_E4M3" if name.endswith("weight_scale") else "U8")

    header = encode_header((name, Tensor(dtype(name, value), value.shape, "", 0)) for name, value in tensors.items())
    path.write_bytes(header + b"".join(value.tobytes() for value in tensors.values()))


@dataclass
class Model:
    tensors: dict
    files: dict  # Values are JSON, or text.

    @property
    def config(self):
        return self.files["config.json"]

    @property
    def quantization(self):
        return self.config["quantization_config"]

    def rename(self, old, new):
        self.tensors = {name.replace(old, new): value for name, value in self.tensors.items()}

    def drop(self, part):
        self.tensors = {name: value for name, value in self.tensors.items() if part not in name}

    def swap(self, first, second):
        for name in [name for name in self.tensors if first in name]:
            other = name.replace(first, second)
            self.tensors[name], self.tensors[other] = self.tensors[other], self.tensors[name]

    def save(self, folder):
        folder.mkdir()
        names = list(self.tensors)
        shards = {"model-1.safetensors": names[::2], "model-2.safetensors": names[1::2]}
        for shard, members in shards.items():
            write_shard(folder / shard, {name: self.tensors[name] for name in members})
        index = {"weight_map": {name: shard for shard, members in shards.items() for name in members}}
        for name, value in (self.files | {"model.safetensors.index.json": index}).items():
            (folder / name).write_text(value if isinstance(value, str) else json.dumps(value))
        return folder


@functools.cache
def _source(kind):
    random = np.random.default_rng(0)

    def weights(*shape):
        return bf16(random.normal(0, 0.02, shape))

    root = "model.language_model." if kind == "vlm" else "model."
    tensors = {f"{root}embed_tokens.weight": weights(320, HIDDEN), "lm_head.weight": weights(320, HIDDEN)}
    tensors[f"{root}norm.weight"] = random.normal(1, 0.1, HIDDEN).astype(np.float32)
    for number in range(2):
        layer = f"{root}layers.{number}"
        tensors |= {f"{layer}.self_attn.{name}_proj.weight": weights(HIDDEN, HIDDEN) for name in "qkvo"}
        tensors[f"{layer}.self_attn.q_proj.bias"] = weights(HIDDEN)
        tensors[f"{layer}.input_layernorm.weight"] = weights(HIDDEN)
        if kind == "moe" and number:
            tensors[f"{layer}.mlp.gate.weight"] = weights(EXPERTS, HIDDEN)
            tensors[f"{layer}.mlp.experts.gate_up_proj"] = weights(EXPERTS, 2 * HIDDEN, HIDDEN)
            tensors[f"{layer}.mlp.experts.down_proj"] = weights(EXPERTS, HIDDEN, HIDDEN)
        else:
            tensors |= {f"{layer}.mlp.{name}_proj.weight": weights(INNER, HIDDEN) for name in ("gate", "up")}
            tensors[f"{layer}.mlp.down_proj.weight"] = weights(HIDDEN, INNER)
    config = {
        "hidden_size": HIDDEN, "num_hidden_layers": 2, "rope_theta": 10000.0, "rope_scaling": None, "eos_token_id": 2,
        "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "torch_dtype": "bfloat16", "num_attention_heads": 2,
    }  # fmt: skip
    vocabulary = {"a": 0, "b": 1, "</s>": 2, "ab": 3}
    files = {
        "tokenizer.json": {"model": {"vocab": vocabulary, "merges": ["a b"]}, "added_tokens": []},
        "tokenizer_config.json": {"eos_token": "</s>", "chat_template": TEMPLATE},
        "vocab.json": vocabulary,
        "generation_config.json": {"eos_token_id": [2, 3], "temperature": 0.6},
        "LICENSE": "Random weights.",
    }
    model_type, architecture = {
        "dense": ("llama", "LlamaForCausalLM"),
        "moe": ("qwen3_moe", "Qwen3MoeForCausalLM"),
    }.get(kind, ("qwen3_5_text", "Qwen3_5ForCausalLM"))
    config |= {"model_type": model_type, "architectures": [architecture]}
    if kind == "vlm":
        tensors |= {"model.visual.blocks.0.attn.qkv.weight": weights(96, 32), "mtp.fc.weight": weights(HIDDEN, INNER)}
        files["preprocessor_config.json"] = {"patch_size": 16}
        del config["architectures"]
        config = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": config}
        config["vision_config"] = {"depth": 1}
    return Model(tensors, files | {"config.json": config})


def source_model(kind):
    """`dense`, `moe` with fused experts, `vlm`, or `text`: the VLM's family with no wrapper."""
    return copy.deepcopy(_source(kind))


def unfused(tensors):
    result = {}
    for name, value in tensors.items():
        block, _, projection = name.rpartition(".")
        if not block.endswith(".experts"):
            result[name] = value
            continue
        parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
        for index, expert in enumerate(value):
            for part, weight in zip(parts, np.split(expert, len(parts)), strict=True):
                result[f"{block}.{index}.{part}.weight"] = weight
    return result


def solve(weight, bits, compensate=True):
    """GPTQ on correlated random inputs. Gives unsigned codes, and scales as [rows, groups]."""
    weight, middle = weight.copy(), 2 ** (bits - 1)
    peaks = np.abs(weight).reshape(len(weight), -1, GROUP).max(axis=2)
    scales = np.where(peaks > 0, peaks / (middle - 0.5), 1).astype(np.float16).astype(np.float32)
    spread, codes = _error_spread(weight.shape[1]), np.empty(weight.shape, np.uint8)
    for column in range(weight.shape[1]):
        scale = scales[:, column // GROUP]
        level = np.rint(weight[:, column] / scale).clip(-middle, middle - 1)
        codes[:, column] = level + middle
        if compensate:
            weight -= np.outer(weight[:, column] - level * scale, spread[column])
    return codes, scales


@functools.cache
def _error_spread(columns):
    inputs = np.random.default_rng(1).normal(size=(2 * columns, columns))
    factor = np.linalg.cholesky(np.linalg.inv(inputs.T @ inputs + 0.1 * columns * np.eye(columns))).T
    return (factor / np.diag(factor)[:, None]).astype(np.float32)


def gptq_parts(weight, bits=4, compensate=True):
    codes, scales = solve(weight, bits, compensate)
    return {
        "qweight": pack(codes, bits).T.copy(),
        "qzeros": pack(np.full(scales.T.shape, 2 ** (bits - 1) - 1), bits),
        "scales": scales.T.astype(np.float16),
        "g_idx": np.arange(weight.shape[1], dtype=np.int32) // GROUP,
    }


def pack_quantized_parts(weight):
    codes, scales = solve(weight, 4)
    return {"weight_packed": pack(codes, 4), "weight_scale": scales, "weight_shape": np.array(weight.shape)}


def nvfp4_parts(weight, global_scale=448 * 6 / 0.125):
    def nearest(levels, values):
        return np.searchsorted((levels[1:] + levels[:-1]) / 2, values).astype(np.uint8)

    scales = nearest(FP8, np.abs(weight).reshape(len(weight), -1, 16).max(axis=2) / 6 * global_scale)
    scaled = weight * global_scale / FP8[scales].repeat(16, axis=1)
    return {
        "weight_packed": pack(nearest(FP4, np.abs(scaled)) + 8 * (scaled < 0), 4).view(np.uint8),
        "weight_scale": scales,
        "weight_global_scale": np.array([global_scale], np.float32),
        "input_global_scale": np.array([500], np.float32),
    }


def _compressed(stored_as, **scheme):
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": stored_as,
        "config_groups": {"group_0": {"targets": ["Linear"], **scheme}},
        "ignore": ["lm_head", "model.visual.blocks.0.attn.qkv", "re:mtp.*", r"re:.*\.gate$"],
    }


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
_FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
FORMATS = {
    "gptq": (gptq_parts, _GPTQ),
    "gptq8": (functools.partial(gptq_parts, bits=8), _GPTQ | {"bits": 8}),
    "gptq2": (functools.partial(gptq_parts, bits=2), _GPTQ | {"bits": 2}),
    "packed": (
        pack_quantized_parts,
        _compressed("pack-quantized", weights={"num_bits": 4, "strategy": "group", "group_size": GROUP}),
    ),
    "nvfp4": (
        nvfp4_parts,
        _compressed("nvfp4-pack-quantized", weights=_FP4, input_activations=_FP4 | {"dynamic": "local"}),
    ),
}


@functools.cache
def _checkpoint(kind, stored_as):
    model = source_model(kind)
    quantize, config = FORMATS[stored_as]
    tensors = {}
    for name, value in unfused(model.tensors).items():
        if PROJECTION.search(name):
            tensors |= {name.removesuffix("weight") + part: data for part, data in quantize(floats(value)).items()}
        else:
            tensors[name] = value
    model.config["quantization_config"] = config
    return Model(tensors, model.files)


class Case:
    """A source and a sound checkpoint of it. Change either, then audit."""

    def __init__(self, folder, kind, stored_as):
        self.folder = folder
        self.source = source_model(kind)
        self.checkpoint = copy.deepcopy(_checkpoint(kind, stored_as))

    def __getitem__(self, name):
        return self.checkpoint.tensors[name]

    def __setitem__(self, name, value):
        self.checkpoint.tensors[name] = value

    def weight_of(self, module):
        return floats(unfused(self.source.tensors)[f"{module}.weight"])

    def store(self, module, parts):
        self.checkpoint.drop(f"{module}.")
        self.checkpoint.tensors |= {f"{module}.{part}": value for part, value in parts.items()}

    def leave_plain(self, *modules):
        for module in modules:
            self.checkpoint.drop(f"{module}.")
            originals = unfused(self.source.tensors).items()
            self.checkpoint.tensors |= {name: value for name, value in originals if f"{module}." in name}

    @functools.cached_property
    def saved(self):
        """The checkpoint's folder. Later changes must be made on disk."""
        self.source.save(self.folder / "source")
        return self.checkpoint.save(self.folder / "checkpoint")

    def audit(self, **options):
        return audit(self.saved, self.folder / "source", **options)

    def codes(self, **options):
        """The codes of the errors and of the warnings."""
        report = self.audit(**options)
        errors = {finding.code for finding in report.findings if finding.severity == "error"}
        assert report.passed == (not errors)
        return errors, {finding.code for finding in report.findings} - errors

    def errors(self, **options):
        return self.codes(**options)[0]

    def blamed(self):
        """The modules that errors name."""
        findings = [finding for finding in self.audit().findings if finding.severity == "error"]
        return {tensor.rpartition(".")[0] for finding in findings for tensor in finding.tensors}
