"""What every codec does. Weights come in stacks of equal matrices, [stack, rows, columns]."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from app.core.schemes import Scheme

Parts = dict[str, torch.Tensor]
"""The stored tensors of a stack of modules, by the last part of their names. Each has the stack as its first axis."""

LEAST_STEP = 2**-24
"""A group of zeros must still have a step to divide by. This is the least that float16 holds."""


@dataclass(frozen=True)
class Grid:
    """A weight is (code - zero) x step. Steps and zeros are float32, [stack, rows, groups]."""

    steps: torch.Tensor
    zeros: torch.Tensor | None = None
    global_scales: torch.Tensor | None = None  # They are [stack, 1, 1], and the steps are already divided by them.

    def rows(self, rows: slice) -> "Grid":
        return Grid(self.steps[:, rows], None if self.zeros is None else self.zeros[:, rows], self.global_scales)

    def replaced_where(self, better: torch.Tensor, other: "Grid") -> "Grid":
        zeros = None if self.zeros is None or other.zeros is None else torch.where(better, other.zeros, self.zeros)
        return Grid(torch.where(better, other.steps, self.steps), zeros, self.global_scales)

    def grouped(self, matrices: torch.Tensor) -> torch.Tensor:
        groups: torch.Tensor = matrices.unflatten(-1, (self.steps.shape[-1], -1))
        return groups

    def values(self, codes: torch.Tensor) -> torch.Tensor:
        """The weights that codes stand for, in float32."""
        groups = self.grouped(codes.float())
        if self.zeros is not None:
            groups = groups - self.zeros.unsqueeze(-1)
        return (groups * self.steps.unsqueeze(-1)).flatten(-2)


class Codec(ABC):
    def __init__(self, scheme: Scheme, model_dtype: torch.dtype) -> None:
        self.scheme, self.model_dtype = scheme, model_dtype

    @abstractmethod
    def candidates(self, weights: torch.Tensor) -> Iterator[Grid]:
        """Grids that the scheme stores exactly. The first is the usual one, and a search tries the others."""

    @abstractmethod
    def nearest(self, scaled: torch.Tensor) -> torch.Tensor:
        """The code nearest to each float32 value. It may work in place."""

    @abstractmethod
    def pack(self, weights: torch.Tensor, grid: Grid) -> Parts:
        """Round the weights onto the grid, and lay them out as the scheme stores them."""

    @abstractmethod
    def unpack(self, parts: Parts) -> torch.Tensor:
        """The weights that `pack` stored, in float32."""

    def pack_input_ranges(self, ranges: torch.Tensor) -> Parts:
        """What the scheme stores about the largest input of each matrix."""
        return {}

    def usual_grid(self, weights: torch.Tensor) -> Grid:
        return next(self.candidates(weights))

    def codes(self, weights: torch.Tensor, grid: Grid) -> torch.Tensor:
        scaled = grid.grouped(weights) / grid.steps.unsqueeze(-1)
        if grid.zeros is not None:
            scaled += grid.zeros.unsqueeze(-1)
        return self.nearest(scaled).flatten(-2)

    def rounded(self, weights: torch.Tensor, grid: Grid) -> torch.Tensor:
        return grid.values(self.codes(weights, grid))

    def groups_of(self, weights: torch.Tensor) -> torch.Tensor:
        """[stack, rows, groups, the columns of a group]."""
        groups: torch.Tensor = weights.unflatten(-1, (-1, self.scheme.group_size or weights.shape[-1]))
        return groups

    def peaks(self, weights: torch.Tensor) -> torch.Tensor:
        """The largest magnitude in each group of each row."""
        lowest, highest = self.groups_of(weights).aminmax(dim=-1)
        return torch.maximum(lowest.abs(), highest.abs())
