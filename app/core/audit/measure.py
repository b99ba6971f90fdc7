"""Sums over decoded and source weights, gathered in one pass of cache-sized blocks."""

from dataclasses import dataclass

import numpy as np

from app.core.audit.decoder import Decoder, Panel
from app.core.audit.smoothing import Smoothing
from app.core.model.anatomy import Linear
from app.core.model.weights import Array, Floats, Weights, to_floats
from app.core.schemes import Scheme

BLOCK_ELEMENTS = 2**16
# Finer steps than this are lost to the range of F16 and FP8 scales, in rows too small to matter.
SMALLEST_STEP = 3e-5
_SAMPLE_ELEMENTS = 2**14
_MOVED_SHARE = 0.002
_FIRST_TWO = np.array([[0], [1]])


@dataclass(frozen=True)
class Grid:
    """A format's levels, seen as evenly spaced ones with the same rounding noise."""

    top: float  # This is the largest level.
    steps: float  # So many steps lie between zero and the top.

    @classmethod
    def of(cls, scheme: Scheme) -> "Grid":
        if scheme.integer:
            return cls(top=(2**scheme.bits - 1) / 2, steps=(2**scheme.bits - 1) / 2)
        return cls(top=6, steps=6) if scheme.bits == 4 else cls(top=448, steps=14)


@dataclass(frozen=True)
class Sums:
    """With w the source's weights and e = decoded - w: Σe², Σw², Σew and Σe along the first axis."""

    groups: Floats  # [4, rows, groups]
    rows: Floats  # [4, rows]
    columns: Floats  # [4, columns], each row counted in its own steps.
    steps: Floats  # [rows]. The step that each row's largest source weight calls for.
    worst: Floats  # [rows]. Each row's largest error, squared, in steps.
    worst_column: Array  # [rows]


class Meter:
    def __init__(
        self, decoder: Decoder, source: Weights, smoothing: Smoothing, linear: Linear, order: Array | None
    ) -> None:
        self._decoder, self._source, self._linear, self._order = decoder, source, linear, order
        self._stored, self._smoothing = source.locate(linear), smoothing
        self._grid = Grid.of(decoder.scheme)
        self._height = max(1, BLOCK_ELEMENTS // linear.columns)
        self._ones = np.ones(linear.columns, np.float32)

    def measure(self, panel: Panel) -> Sums:
        rows, columns = len(panel.codes), self._linear.columns
        sums = Sums(
            groups=np.empty((4, rows, self._decoder.groups), np.float32),
            rows=np.empty((4, rows), np.float32),
            columns=np.zeros((4, columns), np.float32),
            steps=np.empty(rows, np.float32),
            worst=np.empty(rows, np.float32),
            worst_column=np.empty(rows, np.intp),
        )
        least = self._least_steps(panel)
        scratch = np.empty(4 * self._height * columns, np.float32)
        for start in range(0, rows, self._height):
            block = slice(start, min(start + self._height, rows))
            weights = self._original(panel, block)
            planes = scratch[: 4 * weights.size].reshape(4, -1, columns)
            errors = np.subtract(self._decoder.weights(panel, block, self._order), weights, out=planes[3])
            np.square(errors, out=planes[0])
            np.square(weights, out=planes[1])
            np.multiply(errors, weights, out=planes[2])
            sums.groups[:, block] = by_group = self._sum_groups(planes)
            sums.rows[:, block] = by_group @ self._ones[: self._decoder.groups]
            where = planes[:2].argmax(axis=2)  # This is twice as fast as `max`.
            worst, largest = planes[_FIRST_TWO, np.arange(len(weights)), where]
            steps = np.maximum(np.sqrt(largest) / self._grid.steps, least[block], out=sums.steps[block])
            # A row that is over a step off throughout must not drown the others.
            per_step = 1 / np.maximum(steps * steps, sums.rows[0, block] / columns)
            sums.columns[:3] += per_step @ planes[:3]
            sums.columns[3] += np.sqrt(per_step) @ errors
            sums.worst[block], sums.worst_column[block] = worst * per_step, where[0]
        return sums

    def rows(self, panel: Panel, first: int, count: int) -> tuple[Array, Array]:
        """The source's weights and the decoded ones."""
        block = slice(first, min(first + count, len(panel.codes)))
        return self._original(panel, block), self._decoder.weights(panel, block, self._order)

    def is_rounded_to_nearest(self, panel: Panel) -> bool:
        """Error compensation moves several weights in a hundred past their nearest level, so some rows tell."""
        scheme, columns = self._decoder.scheme, self._linear.columns
        # Only small weights count: they cannot have been clipped, and 16-bit arithmetic does not blur them.
        small, absolute, relative = (min(4, self._grid.top / 2), 0.5, 1 / 128) if scheme.integer else (4, 0.25, 0.21)
        if not scheme.integer and scheme.bits == 8:
            small, absolute, relative = 256, 2**-9, 1 / 14
        block = slice(0, min(len(panel.codes), max(4, _SAMPLE_ELEMENTS * (scheme.bits // 4 or 1) // columns)))
        weights = self._original(panel, block)
        errors = np.abs(self._decoder.weights(panel, block, self._order) - weights)
        sizes, scales = np.abs(weights), np.abs(self._decoder.by_column(panel.scales[block]))
        telling = (sizes < small * scales) & (sizes > SMALLEST_STEP)
        moved = telling & (errors > absolute * scales + relative * sizes)
        return bool(np.count_nonzero(moved) + 0.5 < _MOVED_SHARE * np.count_nonzero(telling))

    def _least_steps(self, panel: Panel) -> Array:
        scheme = self._decoder.scheme
        if scheme.integer and scheme.group_rows != 1:  # Other rows may have set the scale.
            return np.asarray(np.abs(panel.scales).max(axis=1, initial=SMALLEST_STEP))
        return np.full(len(panel.codes), SMALLEST_STEP, np.float32)

    def _original(self, panel: Panel, block: slice) -> Array:
        stored = self._source.rows(self._stored, panel.first_row + block.start, panel.first_row + block.stop)
        weights = to_floats(stored, self._stored.dtype)
        weights = self._smoothing.rescaled(self._linear.name, weights, panel.first_row + block.start)
        return weights if self._order is None else weights.take(self._order, axis=1)

    def _sum_groups(self, planes: Floats) -> Array:
        size, columns = self._decoder.group_size, self._linear.columns
        if columns % size:
            return np.add.reduceat(planes, np.arange(0, columns, size), axis=2)
        # BLAS sums short runs several times faster than `sum` does.
        return (planes.reshape(4, -1, size) @ self._ones[:size]).reshape(4, -1, columns // size)
