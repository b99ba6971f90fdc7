"""NVFP4 on one layer: weights are rounded to nearest, and one pass finds the range of every input.

As in llm-compressor, activations pass through the unquantized weights. The arithmetic is compressed-tensors' own.
"""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from compressed_tensors.compressors.nvfp4.helpers import quantize_and_pack_fp4
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams

from app.core.model.anatomy import Linear, Role
from app.core.spec import Nvfp4
from app.core.spec.recipe import NVFP4_GROUP_SIZE
from workers.steps.context import StepContext
from workers.steps.quantize.stream.activations import Activations
from workers.steps.quantize.stream.decoder import Layer
from workers.steps.quantize.stream.experts import DOWN, GATE_UP, down_inputs, routed_rows
from workers.steps.quantize.stream.output import LayerFiles, Packed, unstack
from workers.steps.quantize.stream.passes import Passes

_WEIGHT_ARGUMENTS = preset_name_to_scheme("NVFP4", []).weights
_LARGEST = 448.0 * 6.0  # The largest FP8 scale times the largest FP4 value.
_PACK_ELEMENTS = 2**27


class Nvfp4Quantizer:
    def __init__(self, method: Nvfp4, context: StepContext, hidden: Activations) -> None:
        self._method, self._context, self._hidden = method, context, hidden

    def quantize(self, layer: Layer) -> Packed:
        fused: defaultdict[str, list[Linear]] = defaultdict(list)
        for linear in layer.targets:
            fused[linear.fused_name].append(linear)
        # The members of a fused layer have one input, so the first stands for them all.
        ranges: dict[str, torch.Tensor] = {}
        watchers = {}
        for first, *_ in fused.values():
            path = layer.path(first)
            watch = (
                partial(self._expert_ranges, layer.module.get_submodule(path)) if first.role is Role.EXPERTS else _range
            )
            watchers[path] = partial(_keep_largest, ranges, path, watch)
        Passes(layer.module, layer.arguments, self._hidden).propagate(watchers)

        packed: Packed = {}
        for members in fused.values():
            path = layer.path(members[0])
            if members[0].role is Role.EXPERTS:
                packed |= self._pack_experts(layer, path, ranges[path])
            else:
                stacks = [layer.weight(linear)[None] for linear in members]
                packed |= _pack(layer, [[linear.name for linear in members]], stacks, ranges[path][None])
        return packed

    def replay(self, layer: Layer, files: LayerFiles) -> None:
        Passes(layer.module, layer.arguments, self._hidden).propagate()

    def _expert_ranges(
        self, experts: Any, tokens: torch.Tensor, choices: torch.Tensor, _: torch.Tensor
    ) -> torch.Tensor:
        """[2, experts]: of the inputs to gate and up, and to down. Zero where an expert saw nothing."""
        count = len(experts.down_proj)
        if self._method.calibrate_all_experts:
            down = torch.stack([_range(down_inputs(experts, index, tokens)) for index in range(count)])
            return torch.stack((_range(tokens).expand(count), down))
        ranges = tokens.new_zeros(2, count)
        for index, rows in enumerate(routed_rows(choices, count)):
            if len(rows):
                ranges[0, index], ranges[1, index] = (
                    _range(tokens[rows]),
                    _range(down_inputs(experts, index, tokens[rows])),
                )
        return ranges

    def _pack_experts(self, layer: Layer, path: str, ranges: torch.Tensor) -> Packed:
        if starved := int((ranges[0] == 0).sum()):
            self._context.warn(
                f"No token reached {starved} experts of layer {layer.index}; they take its widest range."
            )
            ranges = torch.where(ranges == 0, ranges.amax(1, keepdim=True), ranges)
        experts = layer.module.get_submodule(path)
        packed: Packed = {}
        for stack, projections, inputs in (
            (experts.gate_up_proj, GATE_UP, ranges[0]),
            (experts.down_proj, DOWN, ranges[1]),
        ):
            names = layer.expert_names(path, *projections)
            step = max(_PACK_ELEMENTS // stack[0].numel(), 1)
            for start in range(0, len(stack), step):
                chunk = slice(start, start + step)
                packed |= _pack(layer, names[chunk], list(stack[chunk].chunk(len(projections), 1)), inputs[chunk])
        return packed


def _range(values: torch.Tensor) -> torch.Tensor:
    lowest, highest = values.aminmax()
    return torch.maximum(-lowest, highest)


def _keep_largest(ranges: dict[str, torch.Tensor], path: str, measure: Any, *inputs: torch.Tensor) -> None:
    found = measure(*inputs)
    ranges[path] = torch.maximum(ranges[path], found) if path in ranges else found


def _global_scales(ranges: torch.Tensor) -> torch.Tensor:
    """Divided in the model's own dtype, as compressed-tensors 0.20 does. An all-zero tensor gets 1."""
    return (_LARGEST / ranges).nan_to_num(nan=float("nan"), posinf=1.0).float()


def _pack(layer: Layer, names: list[list[str]], members: list[torch.Tensor], input_ranges: torch.Tensor) -> Packed:
    """`members` are the stacks of one fused layer, [stack, rows, columns] each. They share a global scale."""
    members = [member.to(layer.stored_dtype) for member in members]
    peaks = [member.unflatten(-1, (-1, NVFP4_GROUP_SIZE)).abs().amax(-1) for member in members]
    global_scales = _global_scales(torch.stack([peak.amax((1, 2)) for peak in peaks]).amax(0))[:, None, None]
    input_scales = _global_scales(input_ranges.to(layer.stored_dtype))[:, None]
    packed: Packed = {}
    for slot, (member, peak) in enumerate(zip(members, peaks, strict=True)):
        scales, _ = calculate_qparams(-peak, peak, _WEIGHT_ARGUMENTS, global_scales)
        nibbles = quantize_and_pack_fp4(member.flatten(0, 1).contiguous(), (scales / global_scales).flatten(0, 1))
        parts = {
            "weight_packed": nibbles.unflatten(0, member.shape[:2]),
            "weight_scale": scales.to(torch.float8_e4m3fn),
            "weight_global_scale": global_scales[:, 0],
            "input_global_scale": input_scales,
        }
        packed |= unstack([row[slot] for row in names], parts)
    return packed
