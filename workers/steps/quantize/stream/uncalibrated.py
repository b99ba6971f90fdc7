"""Layers whose modules are only rounded. They are read as plain matrices, so the model's code is never needed."""

import torch

from app.core.model.weights import Weights
from workers.steps.quantize.stream.codecs import codec_for
from workers.steps.quantize.stream.stacks import Layout, Stack, layouts_of
from workers.steps.quantize.stream.tensors import TORCH_DTYPES, Tensors, bytes_of
from workers.steps.quantize.task import Task


class UncalibratedLayers:
    def __init__(self, task: Task, weights: Weights) -> None:
        self._task, self._weights = task, weights

    def read(self, index: int) -> Tensors:
        """Each stack of the layer, under the name of its first module."""
        stacks = [self._empty_stack(layout) for layout in layouts_of(self._task.targets[index])]
        self._weights.read_into(
            (self._weights.locate(linear), bytes_of(stack.weights[matrix, rows]))
            for stack in stacks
            for modules, rows in stack.members()
            for matrix, linear in enumerate(modules)
        )
        return {stack.first.name: stack.weights for stack in stacks}

    def quantize(self, index: int, state: Tensors) -> Tensors:
        packed: Tensors = {}
        for layout in layouts_of(self._task.targets[index]):
            stack = Stack(layout, state.pop(layout[0][0].name))
            codec = codec_for(self._task.contents.treatments[stack.first.name].scheme, stack.weights.dtype)
            packed |= stack.round_to_nearest(codec, self._task.device)
        return packed

    def _empty_stack(self, layout: Layout) -> Stack:
        first = layout[0][0]
        shape = (len(layout), sum(linear.rows for linear in layout[0]), first.columns)
        dtype = TORCH_DTYPES[self._weights.tensors[first.tensor].dtype]
        return Stack(layout, torch.empty(shape, dtype=dtype, pin_memory=self._task.device.type == "cuda"))
