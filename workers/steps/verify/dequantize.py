"""Turn a checkpoint back into a plain model that transformers loads on any machine.

transformers 5.21's own readers need a kernel library for GPTQ, and load per-expert NVFP4 as garbage without an error.
"""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

from app.core.audit.decoder import Decoder
from app.core.audit.modules import decodable_modules
from app.core.families import Family, family_of
from app.core.model.files import CONFIG_FILE, INDEX_FILE
from app.core.model.folder import read_folder
from app.core.model.weights import Weights
from app.core.plan.types import AcceptedPlan
from workers.steps.quantize.stream.tensors import read_tensor

_SHARD_BYTES = 2 * 10**9
_EXPERT = re.compile(r"(?P<block>.*\.)experts\.(?P<index>\d+)\.(?P<projection>\w+)\.weight")


class _PlainWeights:
    """A checkpoint's tensors, under the names that they had before packing."""

    def __init__(self, weights: Weights) -> None:
        self.files, self._weights = weights.files, weights
        self._quantized = {item.name("weight"): item for item in decodable_modules(weights)}
        parts = {item.name(part) for item in self._quantized.values() for part in item.parts}
        self.names = sorted(self.files.tensors.keys() - parts | self._quantized.keys())

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._quantized:
            return read_tensor(self._weights, self.files.tensors[name])
        decoder = Decoder(self._quantized[name], self._weights)
        panels = [torch.from_numpy(decoder.weights(panel, slice(None))).bfloat16() for panel in decoder.panels()]
        return torch.cat(panels)


def dequantize(checkpoint: Path, plan: AcceptedPlan, destination: Path) -> None:
    with Weights(checkpoint, read_folder(checkpoint)) as stored:
        weights = _PlainWeights(stored)
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(_shards(_tensors(weights, family_of(plan.source.model_type)))):
            save_file(shard, destination / f"plain-{number}.safetensors", metadata={"format": "pt"})
            weight_map |= dict.fromkeys(shard, f"plain-{number}.safetensors")
    (destination / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}), encoding="utf-8")
    for name in weights.files.side_files:
        (destination / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(checkpoint / name, destination / name)
    for config in (weights.files.config, weights.files.text_config):
        config.pop("quantization_config", None)
    (destination / CONFIG_FILE).write_text(json.dumps(weights.files.config), encoding="utf-8")


def _tensors(weights: _PlainWeights, family: Family) -> Iterator[tuple[str, torch.Tensor]]:
    """Experts are fused here, since transformers does that by itself for only some families."""
    blocks: dict[str, set[int]] = defaultdict(set)
    for name in weights.names:
        if family.known and (expert := _EXPERT.fullmatch(name)):
            blocks[expert["block"]].add(int(expert["index"]))
        else:
            yield name, weights[name]
    gate, up, down = family.expert_projections
    for block, indexes in blocks.items():
        experts = [f"{block}experts.{index}" for index in sorted(indexes)]
        gate_up = [torch.cat([weights[f"{expert}.{part}.weight"] for part in (gate, up)]) for expert in experts]
        yield block + family.fused_experts.gate_up, torch.stack(gate_up)
        yield block + family.fused_experts.down, torch.stack([weights[f"{expert}.{down}.weight"] for expert in experts])


def _shards(tensors: Iterator[tuple[str, torch.Tensor]]) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if size > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard
