"""Tells damage from the error that quantization leaves.

The size of an error says little: GPTQ spreads one large weight's rounding error along its row, and in a sound
checkpoint that can exceed the row itself. But such error is unrelated to the weight that it lands on, so decoded
weights follow the source's with a slope of 1. Zeroed, swapped, rescaled and misread weights do not. The main test is
therefore on the slope, over the module, each band of rows or columns, each row, column and group. A second test finds
errors far beyond those of the same row and column.

That second test gives way in *touchy* modules. Where one input is far larger than the rest, GPTQ multiplies its error
into other columns, and a weight clipped there can throw its whole row off. The noisiest column shows how much.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from app.core.audit.decoder import Decoder, Panel
from app.core.audit.measure import SMALLEST_STEP, Grid, Sums
from app.core.model.weights import Array

SIGMAS = 7  # Chance alone does not get there in a billion groups.
SLOPE_SLACK = 0.015
LOST_SLOPE = 0.5  # The weights no longer follow the source's.
EXCESS = 40  # A module, a row or a group is damaged at this many times the usual squared error.
CALM_COLUMN = 0.17  # This is in squared steps. Rounding alone leaves up to 1/12.
STRAY_STEPS = 4
STRAY_SIGMAS = 12
ROW_BAND = 32
PACKED_COLUMNS = 8  # So many zeroed columns side by side are a lost word, not dead inputs.


@dataclass(frozen=True)
class Damage:
    what: str
    where: str
    certain: bool = True


def off_slope(
    errors: Array, weights: Array, cross: Array, noise: Array | float, count: float, leeway: Array | float = 0
) -> Array:
    """Where the slope, 1 + cross / weights, is further from 1 than the scatter around it explains."""
    scatter = np.maximum(errors - cross * cross / (weights + 1e-30), noise)
    allowed = SLOPE_SLACK * weights + SIGMAS * np.sqrt(scatter * weights / count) + leeway
    # Clipping and rounding to zero shrink weights, by about as much as the noise.
    within: Array = (cross <= allowed) & (cross >= -allowed - 1.5 * noise)
    return ~within


def _touchiness(column_errors: Array, rows: int) -> float:
    """The noisiest column's squared error, in units of what GPTQ leaves in a calm module."""
    return max(1.0, float(column_errors.max()) / rows / CALM_COLUMN)


class Inspector(ABC):
    """Judges one module from the sums of its panels."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._grid = decoder, Grid.of(decoder.scheme)
        self._bands = np.zeros((4, decoder.groups))  # Σe², Σw², Σew and rounding noise, over all rows.
        self._columns = np.zeros((4, decoder.columns))

    @abstractmethod
    def add(self, panel: Panel, sums: Sums) -> None: ...

    @abstractmethod
    def differs_as_a_whole(self) -> bool: ...

    @abstractmethod
    def damage(self) -> Damage | None: ...

    @property
    def squared_error(self) -> float:
        return float(self._bands[0].sum())

    @property
    def squared_weights(self) -> float:
        return float(self._bands[1].sum())

    def slope(self) -> float:
        return float(1 + self._bands[2].sum() / self._bands[1].sum())

    def dead_columns(self) -> Array:
        """GPTQ zeroes the columns whose input was always zero."""
        errors, weights, cross, _ = self._columns
        telling = weights > self._decoder.rows / 2
        return np.flatnonzero(telling & (np.abs(errors + 2 * cross + weights) < 1e-4 * weights))

    def _tally(self, panel: Panel, sums: Sums) -> tuple[Array, Array]:
        """Adds to the module's sums, and gives each group's step and rounding noise."""
        size = self._decoder.group_size
        # A damaged scale must not excuse itself, so the source's row bounds it.
        steps = np.abs(panel.scales) * np.float32(self._grid.top / self._grid.steps)
        steps = np.fmax(np.fmin(steps, 2 * sums.steps[:, None]), np.float32(SMALLEST_STEP))
        noise = steps * steps * np.float32(size / 12)
        ones = np.ones(len(noise), np.float32)
        self._bands[:3] += ones @ sums.groups[:3]
        self._bands[3] += ones @ noise
        self._columns += sums.columns
        return steps, noise


class PlainInspector(Inspector):
    """For weights that were only rounded, with or without GPTQ's compensation."""

    def __init__(self, decoder: Decoder, rounded: bool) -> None:
        super().__init__(decoder)
        self._rounded = rounded
        self._strays: list[tuple[int, int, float]] = []
        self._local: Damage | None = None
        self._leeway = 0.0
        self._row_errors = 0.0  # This adds up each row's mean squared error, in steps.

    def add(self, panel: Panel, sums: Sums) -> None:
        steps, noise = self._tally(panel, sums)
        touchiness = _touchiness(sums.columns[0], len(sums.steps))
        # One large weight may decide a slope, and be a few steps off.
        leeway = 2 * self._grid.steps * sums.steps**2
        self._leeway = max(self._leeway, float(leeway.max()))
        self._local = (
            self._local
            or self._in_rows(panel, sums, noise, leeway * touchiness**0.5, EXCESS * touchiness)
            or self._in_groups(panel, sums, steps, noise, touchiness)
        )
        row_error = sums.rows[0] / (sums.steps**2 * self._decoder.columns)
        self._row_errors += float(row_error.sum())
        least = max(STRAY_STEPS, self._grid.steps / 4) ** 2
        stray = (sums.worst > least) & (sums.worst > 4**2 * row_error)
        self._strays += [
            (panel.first_row + int(row), int(sums.worst_column[row]), float(sums.worst[row]))
            for row in np.flatnonzero(stray)
        ]

    def differs_as_a_whole(self) -> bool:
        elements = self._decoder.rows * self._decoder.columns
        errors, weights, cross, noise = self._bands.sum(axis=1)
        in_steps = self._row_errors / self._decoder.rows
        return bool(off_slope(errors, weights, cross, noise, elements, self._leeway)) or not in_steps < EXCESS / 12

    def damage(self) -> Damage | None:
        return self._in_column_bands() or self._local or self._in_columns() or self._stray_weight()

    def _in_rows(self, panel: Panel, sums: Sums, noise: Array, leeway: Array, limit: float) -> Damage | None:
        columns = self._decoder.columns
        errors, weights, cross = sums.rows[:3]
        noise = noise @ np.ones(noise.shape[1], np.float32)
        wrong = off_slope(errors, weights, cross, noise, columns, leeway)
        excess = errors / (sums.steps**2 * (columns / 12))
        if not excess.max() <= limit:
            wrong |= ~(excess <= limit * max(1, np.median(excess)))
        if wrong.any():
            return Damage("Whole rows", f"{wrong.sum()} from row {panel.first_row + wrong.argmax()}")
        starts = np.arange(0, len(errors), ROW_BAND)
        errors, weights, cross, noise = np.add.reduceat(np.stack([errors, weights, cross, noise]), starts, axis=1)
        wrong = off_slope(errors, weights, cross, noise, ROW_BAND * columns, np.maximum.reduceat(leeway, starts))
        if wrong.any():
            return Damage("Whole rows", f"{ROW_BAND} from row {panel.first_row + starts[wrong.argmax()]}")
        return None

    def _in_groups(self, panel: Panel, sums: Sums, steps: Array, noise: Array, touchiness: float) -> Damage | None:
        size = self._decoder.group_size
        errors, weights, cross, offsets = sums.groups
        # Only groups with more error than rounding leaves can be wrong, and in a sound module they are few.
        suspects = np.flatnonzero(~(errors <= np.float32(3) * noise))
        if not suspects.size:
            return None
        at = np.divmod(suspects, self._decoder.groups)
        row_noise = sums.steps**2 * np.float32(size / 12)
        error, weight, product, step, own_noise = errors[at], weights[at], cross[at], steps[at], noise[at]
        leeway = 1.5 * touchiness**0.5 * step * np.minimum(np.sqrt(weight), step * self._grid.steps)
        wrong = off_slope(error, weight, product, own_noise, size, leeway)
        if self._rounded:
            # No weight is over half a step off, unless a searched scale clipped it.
            wrong |= error > 3.3 * own_noise + 0.07 * weight
        if self._decoder.scheme.integer:
            offset = offsets[at]
            wrong |= (np.abs(offset) > 0.75 * size * step) & (error - offset * offset / size < 4 * own_noise)

        lost = np.abs(product) > LOST_SLOPE * weight
        if (lost & (weight > 12 * row_noise[at[0]]) | (error > EXCESS * row_noise[at[0]])).any():
            in_column = np.median(errors / row_noise[:, None], axis=0)
            usual = np.maximum(row_noise[at[0]] * np.maximum(in_column[at[1]], 1), np.median(errors, axis=1)[at[0]])
            wrong |= lost & (weight > 12 * usual) | (error > EXCESS * touchiness * usual)
        if not wrong.any():
            return None
        first = wrong.argmax()
        return Damage("Single groups", f"{wrong.sum()} from row {panel.first_row + at[0][first]}, group {at[1][first]}")

    def _in_column_bands(self) -> Damage | None:
        errors, weights, cross, noise = self._bands
        count = self._decoder.rows * self._decoder.group_size
        wrong = off_slope(errors, weights, cross, noise, count, self._leeway)
        return Damage("Whole groups of columns", f"{wrong.sum()} from group {wrong.argmax()}") if wrong.any() else None

    def _in_columns(self) -> Damage | None:
        rows = self._decoder.rows
        errors, weights, cross, offsets = self._columns
        # Weights under a step or so round to zero, which bends the slope.
        telling = weights > rows / 2
        lost = (np.abs(cross) > LOST_SLOPE * weights) & off_slope(errors, weights, cross, rows / 12, rows)
        # Quantization errs in both directions alike.
        shifted = np.abs(offsets) > 2 * rows + SIGMAS * np.sqrt(np.abs(errors - offsets * offsets / rows))
        wrong = telling & lost | shifted
        dead = self.dead_columns()
        span = PACKED_COLUMNS - 1
        if not (dead[span:] - dead[: max(len(dead) - span, 0)] == span).any():
            wrong[dead] = False
        return Damage("Whole columns", f"{wrong.sum()} from column {wrong.argmax()}") if wrong.any() else None

    def _stray_weight(self) -> Damage | None:
        dead = set(self.dead_columns().tolist()) if self._strays else set()
        for row, column, error in self._strays:
            others = self._columns[0].copy()
            others[column] -= error
            limit = STRAY_SIGMAS**2 * _touchiness(others, self._decoder.rows) * others[column] / self._decoder.rows
            if error > limit and column not in dead:
                return Damage("Single weights", f"row {row}, column {column}")
        return None
