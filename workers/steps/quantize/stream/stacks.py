"""Modules as codecs take them: those with one input as one tall matrix, and a layer's experts as a stack of those."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from app.core.model.anatomy import Linear
from workers.steps.quantize.stream.codecs.codec import Codec, Grid
from workers.steps.quantize.stream.tensors import Tensors, unstack

Layout = list[list[Linear]]
"""For each matrix of a stack, its modules from top to bottom."""

_ROUNDING_ELEMENTS = 2**27


@dataclass(frozen=True)
class Stack:
    layout: Layout
    weights: torch.Tensor  # [matrices, rows, columns]

    @property
    def first(self) -> Linear:
        return self.layout[0][0]

    def members(self) -> Iterator[tuple[list[Linear], slice]]:
        """The modules that stand at the same place in every matrix, and the rows that they take."""
        bounds = accumulate((linear.rows for linear in self.layout[0]), initial=0)
        for slot, (start, stop) in enumerate(pairwise(bounds)):
            yield [matrix[slot] for matrix in self.layout], slice(start, stop)

    def chunks(self, elements: int, extra_per_matrix: int = 0) -> Iterator[tuple[slice, "Stack"]]:
        """Views of as many matrices as stay within so many elements, and never less than one."""
        step = max(elements // (self.weights[0].numel() + extra_per_matrix), 1)
        for start in range(0, len(self.layout), step):
            chunk = slice(start, start + step)
            yield chunk, Stack(self.layout[chunk], self.weights[chunk])

    def encode(self, codec: Codec, weights: torch.Tensor, grid: Grid, overwrite: bool) -> Tensors:
        """The stored tensors of `weights`. With `overwrite`, the stack then holds what those decode to."""
        packed: Tensors = {}
        for modules, rows in self.members():
            parts = codec.pack(weights[:, rows], grid.rows(rows))
            if overwrite:
                self.weights[:, rows] = codec.unpack(parts)
            packed |= unstack([linear.name for linear in modules], parts)
        return packed

    def round_to_nearest(self, codec: Codec, device: torch.device, overwrite: bool = False) -> Tensors:
        packed: Tensors = {}
        for _, chunk in self.chunks(_ROUNDING_ELEMENTS):
            weights = chunk.weights.to(device, non_blocking=True)
            packed |= chunk.encode(codec, weights, codec.usual_grid(weights), overwrite)
        return packed


def layouts_of(linears: Iterable[Linear]) -> list[Layout]:
    """One for each dense layer that vLLM builds, and one for each kind of matrix in a layer's experts."""
    matrices: defaultdict[str, list[Linear]] = defaultdict(list)
    for linear in sorted(linears, key=lambda linear: (linear.expert or 0, linear.name)):
        matrices[linear.matrix_name].append(linear)
    layouts: defaultdict[object, Layout] = defaultdict(list)
    for matrix in matrices.values():
        shapes = tuple((linear.projection, linear.rows, linear.columns) for linear in matrix)
        layouts[matrix[0].fused_name, shapes].append(matrix)
    return list(layouts.values())
