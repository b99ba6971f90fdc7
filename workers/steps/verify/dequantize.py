"""Turn a checkpoint back into a plain model that transformers loads on any machine.

transformers 5.21's own readers need a kernel library for GPTQ, and load per-expert NVFP4 as garbage without an error.
"""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from app.core.audit.decoder import levels
from app.core.audit.scheme import PACKED_PARTS, Scheme
from app.core.model.families import Family, family_of
from app.core.model.files import CONFIG_FILE, INDEX_FILE
from app.core.model.folder import read_folder
from app.core.plan.types import AcceptedPlan

_SHARD_BYTES = 2 * 10**9
_EXPERT = re.compile(r"(?P<block>.*\.)experts\.(?P<index>\d+)\.(?P<projection>\w+)\.weight")


class _Weights:
    """A checkpoint's tensors, under the names that they had before packing."""

    def __init__(self, folder: Path, plan: AcceptedPlan, stack: ExitStack) -> None:
        self.files = read_folder(folder)
        self._open = {name: stack.enter_context(safe_open(folder / name, "pt")) for name in self.files.weight_files}
        self._scheme = Scheme(plan.output.format, plan.method.bits if plan.method.type == "gptq" else 4, None)
        split = [name.rpartition(".") for name in self.files.tensors]
        self._packed = {module for module, _, part in split if part == self._scheme.codes_part}
        plain = [
            module + dot + part for module, dot, part in split if not (module in self._packed and part in PACKED_PARTS)
        ]
        self.names = sorted([*plain, *(f"{module}.weight" for module in self._packed)])

    def __getitem__(self, name: str) -> torch.Tensor:
        module = name.removesuffix(".weight")
        if module not in self._packed:
            return self._stored(name)
        scheme = self._scheme
        codes, scales = (self._stored(f"{module}.{part}") for part in (scheme.codes_part, scheme.scales_part))
        if scheme.format == "gptq":
            codes, scales = codes.T.contiguous(), scales.T
        scales = scales.float()
        if scheme.format == "nvfp4-pack-quantized":
            scales = scales / self._stored(f"{module}.weight_global_scale")
        columns = codes.shape[1] * codes.element_size() * 8 // scheme.bits
        groups = torch.from_numpy(levels(codes.numpy(), scheme, columns)).reshape(*scales.shape, -1)
        return (groups * scales[..., None]).flatten(1).bfloat16().contiguous()

    def _stored(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._open[self.files.tensors[name].file].get_tensor(name)
        return tensor


def dequantize(checkpoint: Path, plan: AcceptedPlan, destination: Path) -> None:
    with ExitStack() as stack:
        weights = _Weights(checkpoint, plan, stack)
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


def _tensors(weights: _Weights, family: Family) -> Iterator[tuple[str, torch.Tensor]]:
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
