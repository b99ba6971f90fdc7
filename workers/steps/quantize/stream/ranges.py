"""The scales that come from the largest activations of a layer."""

from collections.abc import Callable
from functools import partial

import torch

from workers.steps.quantize.stream import statistics
from workers.steps.quantize.stream.codecs import codec_for
from workers.steps.quantize.stream.codecs.codec import LEAST_STEP
from workers.steps.quantize.stream.codecs.fp8 import LARGEST_CODE
from workers.steps.quantize.stream.layer import Layer
from workers.steps.quantize.stream.passes import Watchers
from workers.steps.quantize.stream.stacks import layouts_of
from workers.steps.quantize.stream.tensors import Tensors, unstack
from workers.steps.quantize.task import Task

# Served text can exceed what calibration saw. FP8 has range to spare, so leaving room costs no precision.
_CACHE_HEADROOM = 2


class Ranges:
    """It watches the inputs of modules whose schemes store a scale for them, and stands in for a KV cache."""

    def __init__(self, task: Task, layer: Layer) -> None:
        self._task, self._layer, self._treatments = task, layer, task.contents.treatments
        self._layouts = layouts_of(item for item in layer.targets if self._treatments[item.name].scheme.input_part)
        self._largest: dict[str, torch.Tensor] = {}
        self.cache_scales = [name for name in task.contents.added if layer.attention and name.startswith(layer.prefix)]

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
        """transformers calls this on a cache, with the keys already rotated as vLLM stores them."""
        for name, tensor in zip(self.cache_scales, (keys, values), strict=True):
            self._keep_largest(name, statistics.largest_magnitude, tensor)
        return keys, values

    def watchers(self) -> Watchers:
        # The members of a fused layer have one input, so the first stands for them all.
        firsts = {self._layer.path(layout[0][0]): layout[0][0] for layout in self._layouts}
        watchers: Watchers = []
        for path, first in firsts.items():
            measure: Callable[..., torch.Tensor] = statistics.largest_magnitude
            if first.expert is not None:
                all_experts = self._treatments[first.name].algorithm.all_experts
                measure = partial(statistics.expert_ranges, self._layer.holder(first), all_experts)
            watchers.append((path, partial(self._keep_largest, path, measure)))
        return watchers

    def packed(self) -> Tensors:
        largest = {name: self._largest[name].float().cpu().view(1) for name in self.cache_scales}
        packed = {
            name: (value * _CACHE_HEADROOM / LARGEST_CODE).clamp(min=LEAST_STEP) for name, value in largest.items()
        }
        for layout in self._layouts:
            first = layout[0][0]
            path = self._layer.path(first)
            if first.expert is None:
                ranges = self._largest[path][None]
            else:
                ranges = self._without_starved(path)[int(first.in_vllm.split == "row")]
            parts = codec_for(self._treatments[first.name].scheme, self._task.model_dtype).pack_input_ranges(ranges)
            for modules in zip(*layout, strict=True):
                packed |= unstack([linear.name for linear in modules], parts)
        return packed

    def _keep_largest(self, key: str, measure: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> None:
        found = measure(*inputs[:2])  # Experts are also given their routing weights, which do not matter here.
        self._largest[key] = torch.maximum(self._largest.get(key, found), found)

    def _without_starved(self, path: str) -> torch.Tensor:
        ranges = self._largest[path]
        if starved := int((ranges[0] == 0).sum()):
            index = self._layer.index
            self._task.context.warn(f"No token reached {starved} experts of layer {index}; they take its widest range.")
            self._largest[path] = torch.where(ranges == 0, ranges.amax(1, keepdim=True), ranges)
        return self._largest[path]
