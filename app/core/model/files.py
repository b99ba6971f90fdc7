"""A model's config, file list and tensor headers, from any place that can read the start of a file."""

import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from app.core.errors import QuantkilnError
from app.core.model.headers import LENGTH_BYTES, Tensor, header_length, parse_header
from app.core.text import some_of

CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
SINGLE_WEIGHTS_FILE = "model.safetensors"
MAX_JSON_BYTES = 64 * 2**20

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_WEIGHT_SUFFIXES = (*_PICKLE_SUFFIXES, ".safetensors", ".gguf", ".onnx", ".h5", ".msgpack", ".ot", ".index.json")
# They describe the source's weights, so they would be wrong beside other weights.
_NOT_CARRIED = {CONFIG_FILE, "README.md", "params.json", "quantize_config.json", "recipe.yaml"}
_PARALLEL_READS = 8

ReadStart = Callable[[str, int], bytes]
"""Given a file's name and a count, at most that many of its first bytes."""


@dataclass(frozen=True)
class ModelFiles:
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    sizes: Mapping[str, int]  # Every file, by relative path.

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type", ""))

    @property
    def text_config(self) -> dict[str, Any]:
        nested = self.config.get("text_config")
        return nested if isinstance(nested, dict) else self.config

    @property
    def weight_files(self) -> list[str]:
        return sorted({tensor.file for tensor in self.tensors.values()})

    @property
    def side_files(self) -> list[str]:
        """Tokenizer, template, processor, generation, code and licence files: they travel byte for byte."""
        return sorted(name for name in self.sizes if is_side_file(name))

    @property
    def tensor_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def is_side_file(name: str) -> bool:
    path = PurePosixPath(name)
    in_place = len(path.parts) == 1 or path.parts[:-1] == ("additional_chat_templates",)
    return in_place and not (path.name.startswith(".") or name in _NOT_CARRIED or name.endswith(_WEIGHT_SUFFIXES))


def is_processor_file(name: str) -> bool:
    return name.endswith("processor_config.json")


def read_model(label: str, sizes: Mapping[str, int], read_start: ReadStart) -> ModelFiles:
    """Read the config and every header. `label` names the model in messages."""
    if CONFIG_FILE not in sizes:
        adapter = "adapter_config.json" in sizes
        hint = "Merge the adapter into its base model first." if adapter else "Name a model in transformers' format."
        raise QuantkilnError("not_a_model", f"{label} has no {CONFIG_FILE}.", hint, "model")
    config = read_json(CONFIG_FILE, read_start)
    weight_files = _weight_files(label, sizes, read_start)
    tensors: dict[str, Tensor] = {}
    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        for header in pool.map(lambda file: read_header(file, sizes[file], read_start), weight_files):
            if repeated := sorted(header.keys() & tensors.keys()):
                message = f"{label} holds {some_of(repeated)} in more than one file."
                raise QuantkilnError("corrupt_weights", message, "Remove the stale shards.", "model")
            tensors |= header
    return ModelFiles(config, tensors, sizes)


def read_header(file: str, size: int, read_start: ReadStart) -> dict[str, Tensor]:
    length = header_length(file, read_start(file, LENGTH_BYTES), size)
    return parse_header(file, read_start(file, LENGTH_BYTES + length)[LENGTH_BYTES:], size)


def read_json(name: str, read_start: ReadStart) -> dict[str, Any]:
    try:
        value = json.loads(read_start(name, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise QuantkilnError("invalid_config", f"{name} is not JSON: {error}.", "Repair the file.", "model") from None
    if not isinstance(value, dict):
        raise QuantkilnError("invalid_config", f"{name} is not a JSON object.", "Repair the file.", "model")
    return value


def _weight_files(label: str, sizes: Mapping[str, int], read_start: ReadStart) -> list[str]:
    # transformers prefers the single file to an index.
    if SINGLE_WEIGHTS_FILE in sizes:
        return [SINGLE_WEIGHTS_FILE]
    if INDEX_FILE in sizes:
        weight_map = read_json(INDEX_FILE, read_start).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise QuantkilnError("corrupt_weights", f"{INDEX_FILE} has no weight_map.", "Repair the file.", "model")
        shards = sorted({str(file) for file in weight_map.values()})
        # Only listed files are ever opened, so an index cannot lead out of its model.
        if missing := [file for file in shards if file not in sizes]:
            message = f"{INDEX_FILE} names {some_of(missing)}, which {label} does not contain."
            raise QuantkilnError("missing_weights", message, "Download or save the model again.", "model")
        return shards
    if pickled := sorted(name for name in sizes if name.endswith(_PICKLE_SUFFIXES) and name != "training_args.bin"):
        raise QuantkilnError(
            "pickled_weights",
            f"{label} has only pickled weights ({some_of(pickled)}), and loading those can run code.",
            "Convert them to safetensors: load the model on a machine that you trust and call save_pretrained().",
            "model",
        )
    message = f"{label} has neither {SINGLE_WEIGHTS_FILE} nor {INDEX_FILE}."
    raise QuantkilnError("missing_weights", message, "Name a model with unquantized safetensors weights.", "model")
