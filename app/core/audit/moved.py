"""Tells damage from sound weights that a declared recipe moved on purpose.

Searched or fixed scales clip the largest weights. QEP multiplies a module by a matrix near the identity, which can
shrink an input by its `alpha` and throw error far beyond a step. Neither leaves error that is unrelated to the weight,
so the plain tests do not hold. Here a part is damaged when it looks as only damage does: constant, a multiple of the
source's, or ordinary weights unrelated to it. A part that is merely far off is reported as doubtful.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from app.core.audit.damage import LOST_SLOPE, PACKED_COLUMNS, ROW_BAND, Damage, Inspector, off_slope
from app.core.audit.decoder import Decoder, Panel
from app.core.audit.measure import SMALLEST_STEP, Meter, Sums
from app.core.model.weights import Array

SUSPECT_ERROR = 0.08  # A row or group with less squared relative error than this is not looked at again.
SECOND_LOOKS = 32  # At most this many rows, and this many groups, of a panel are looked at again.
UNRELATED = 0.3  # Weights with a lower cosine or slope do not follow the source's.
PROPORTIONAL = 0.9  # Weights with a higher cosine are a multiple of the source's.
# Among the billions of small groups in a large model, some follow the source's, or fail to, by chance.
FEW_WEIGHTS = 32
PROPORTIONAL_IN_FEW = 0.98
SCATTERED_SHARE = 0.04
OFFSET_SHARE = 0.7  # A group is shifted when one common offset explains more than this of its squared error.
_UNCAPPED_SHARE = 0.85
_SAMPLE_ROWS = 16

Span = tuple[float, float]


@dataclass(frozen=True)
class Slopes:
    """What sound weights stay within."""

    module: Span
    bulk: Span  # This is for a module's ordinary weights, which clipping does not reach.
    part: Span
    usual_module: Span  # A slope outside the usual span draws a warning.
    usual_part: Span

    @classmethod
    def of(cls, alpha: float) -> "Slopes":
        return cls(
            module=(0.68 - 0.3 * alpha, 1.1 + 0.4 * alpha),
            bulk=(0.9 - 0.6 * alpha, 1.07 + 0.4 * alpha),
            part=(0.6 * (1 - alpha), 1.5 + 0.5 * alpha),
            usual_module=(0.88 - 0.12 * alpha, 1.04 + 0.1 * alpha),
            usual_part=(0.75 - 0.3 * alpha, 1.22 + 0.2 * alpha),
        )


def _outside(span: Span, weights: Array, cross: Array, leeway: Array | float) -> Array:
    within: Array = (cross >= (span[0] - 1) * weights - leeway) & (cross <= (span[1] - 1) * weights + leeway)
    return ~within


def _capped(values: Array) -> Array:
    """Clip the largest values, so that a few large weights cannot decide."""
    rank = int(_UNCAPPED_SHARE * values.shape[-1])
    caps = np.partition(np.abs(values), rank)[..., rank, None]
    return np.asarray(values.clip(-caps, caps), np.float64)


def _middle(values: Array) -> Array:
    """The lower median of each row, which of two groups is the sound one. Sorting is faster than `np.median`."""
    return np.sort(values)[..., (values.shape[-1] - 1) // 2]


class MovedInspector(Inspector):
    def __init__(self, decoder: Decoder, meter: Meter, alpha: float) -> None:
        super().__init__(decoder)
        self._meter, self._shifted, self._slopes = meter, alpha > 0, Slopes.of(alpha)
        self._found: list[Damage] = []
        self._rescaled = False
        self._largest = 0.0  # This is the largest squared weight. One weight may decide a slope.
        self._groups_off = np.zeros(3)  # These count groups that are too small, too large, and far too coarse.
        self._rows_off = np.zeros(2)  # These count the rows that are a level or more too low, and too high.

    def add(self, panel: Panel, sums: Sums) -> None:
        steps, noise = self._tally(panel, sums)
        largest = (self._grid.steps * sums.steps) ** 2
        self._largest = max(self._largest, float(largest.max()))
        errors, weights, cross, _ = sums.groups
        leeway = 0.1 * weights + 0.2 * (self._grid.steps * steps) ** 2
        off = off_slope(errors, weights, cross, noise, self._decoder.group_size, leeway)
        coarse = np.abs(panel.scales) > 4 * sums.steps[:, None]
        self._groups_off += [np.count_nonzero(groups) for groups in (off & (cross < 0), off & (cross > 0), coarse)]
        levels = sums.rows[3] / (steps.mean(axis=1) * self._decoder.columns)
        self._rows_off += [np.count_nonzero(levels * direction > 0.5) for direction in (-1, 1)]
        if not panel.first_row:
            self._rescaled = self._is_bulk_rescaled(panel)
        self._found += [*self._in_row_bands(panel, sums, largest), *self._in_rows_and_groups(panel, sums)]
        self._found += self._in_zero_points(panel, sums, steps)

    def differs_as_a_whole(self) -> bool:
        _, weights, cross, _ = self._bands.sum(axis=1)
        smaller, larger, coarse = self._groups_off / (self._decoder.rows * self._decoder.groups)
        return bool(
            _outside(self._slopes.module, weights, cross, self._largest)
            or (self._rescaled and _outside(self._slopes.bulk, weights, cross, 0))
            or min(smaller, larger) > SCATTERED_SHARE  # The scales are other groups'.
            or coarse > 0.9
            or self._rows_off.max() > 0.9 * self._decoder.rows
        )

    def damage(self) -> Damage | None:
        found = [*self._in_column_bands(), *self._found, *self._in_columns()]
        _, weights, cross, _ = self._bands.sum(axis=1)
        if _outside(self._slopes.usual_module, weights, cross, self._largest):
            found.insert(0, Damage("Whole modules", f"slope {self.slope():.3g}", certain=False))
        return max(found, key=lambda damage: damage.certain, default=None)

    def _is_bulk_rescaled(self, panel: Panel) -> bool:
        """Nearly all of the first rows are the source's, times a factor that the recipe does not explain."""
        source, decoded = map(_capped, self._meter.rows(panel, 0, _SAMPLE_ROWS))
        weights, product = np.square(source).sum(axis=1), (source * decoded).sum(axis=1)
        proportional = product * product > 0.95**2 * weights * np.square(decoded).sum(axis=1)
        rescaled = proportional & _outside(self._slopes.bulk, weights, product - weights, 0)
        return bool(np.count_nonzero(rescaled) > 0.7 * _SAMPLE_ROWS)

    def _judge_bands(self, errors: Array, weights: Array, cross: Array, leeway: Array | float) -> tuple[Array, Array]:
        """The damaged and the doubtful. Weights that drown in error lose their slope, and may still be sound."""
        decoded, product = errors + 2 * cross + weights, weights + cross
        proportional = product * product > PROPORTIONAL**2 * decoded * weights
        lost = ~(cross >= (UNRELATED / 2 - 1) * weights - leeway)
        rescaled = _outside(self._slopes.part, weights, cross, leeway) & proportional
        return lost | rescaled, _outside(self._slopes.usual_part, weights, cross, leeway)

    def _in_row_bands(self, panel: Panel, sums: Sums, largest: Array) -> Iterator[Damage]:
        starts = np.arange(0, len(largest), ROW_BAND)
        errors, weights, cross = np.add.reduceat(sums.rows[:3], starts, axis=1)
        verdicts = self._judge_bands(errors, weights, cross, np.maximum.reduceat(largest, starts))
        for wrong, certain in zip(verdicts, (True, False), strict=True):
            if wrong.any():
                yield Damage("Whole rows", f"{ROW_BAND} from row {panel.first_row + starts[wrong.argmax()]}", certain)

    def _in_zero_points(self, panel: Panel, sums: Sums, steps: Array) -> Iterator[Damage]:
        """A wrong zero point moves a whole group by whole steps and leaves its slope alone. No recipe does that."""
        if panel.zeros is None:
            return
        errors, offsets, size = sums.groups[0], sums.groups[3], self._decoder.group_size
        shifted = (np.abs(offsets) > 0.75 * size * steps) & (offsets * offsets > OFFSET_SHARE * size * errors)
        if shifted.any():
            row, group = np.argwhere(shifted)[0]
            yield Damage("Single groups", f"{shifted.sum()} from row {panel.first_row + row}, group {group}")

    def _in_column_bands(self) -> Iterator[Damage]:
        errors, weights, cross, noise = self._bands
        verdicts = self._judge_bands(errors, weights, cross, self._largest + 1.5 * noise)
        for wrong, certain in zip(verdicts, (True, False), strict=True):
            if wrong.any():
                yield Damage("Whole groups of columns", f"{wrong.sum()} from group {wrong.argmax()}", certain)

    def _in_columns(self) -> Iterator[Damage]:
        """Quiet inputs take up the others' error, so only a packed word's worth of lost columns is certain."""
        errors, weights, cross, _ = self._columns
        rows = self._decoder.rows
        slopes = 1 + cross / weights
        lost = (weights > max(rows / 2, float(np.median(weights)) / 10)) & (slopes < LOST_SLOPE)
        in_word, size = PACKED_COLUMNS * 4 // max(self._decoder.scheme.bits, 4), self._decoder.group_size
        for start in np.flatnonzero(np.convolve(lost, np.ones(in_word), "valid") == in_word):
            word, band = slopes[start:][:in_word], slopes[start - start % size :][:size]
            if rows >= 2 * ROW_BAND and word.mean() < UNRELATED and np.mean(band > 0.7) > 0.4:
                yield Damage("Whole columns", f"{lost.sum()} from column {start}")
                return
        lost &= off_slope(errors, weights, cross, rows / 12, rows)
        lost[self.dead_columns()] = False
        if lost.any():
            yield Damage("Whole columns", f"{lost.sum()} from column {lost.argmax()}", certain=False)

    def _in_rows_and_groups(self, panel: Panel, sums: Sums) -> Iterator[Damage]:
        errors, weights = sums.rows[:2]
        for row in _worst(errors > SUSPECT_ERROR * weights, errors / weights):
            [source], [decoded] = self._meter.rows(panel, row, 1)
            if (certain := self._second_look(source, decoded, trust_unrelated=True)) is not None:
                yield Damage("Whole rows", f"row {panel.first_row + row}", certain)

        errors, weights = sums.groups[:2]
        suspect = errors > SUSPECT_ERROR * weights
        if not suspect.any():
            return
        squared_steps = sums.steps[:, None] ** 2
        usual = np.maximum(_middle((errors / squared_steps).T) * squared_steps, _middle(errors)[:, None])
        size = self._decoder.group_size
        for index in _worst(suspect & (errors > 3 * usual), errors / usual):
            row, group = divmod(index, self._decoder.groups)
            source, decoded = (values[0, group * size :][:size] for values in self._meter.rows(panel, row, 1))
            # QEP can overwrite one head's weights in one row.
            calm = not self._shifted and weights[row, group] > 12 * usual[row, group]
            if (certain := self._second_look(source, decoded, trust_unrelated=calm)) is not None:
                yield Damage("Single groups", f"row {panel.first_row + row}, group {group}", certain)

    def _second_look(self, source: Array, decoded: Array, trust_unrelated: bool) -> bool | None:
        """True: damaged. False: doubtful. None: the bulk of the weights follows the source's, or cannot tell."""
        starts = np.arange(0, len(source), self._decoder.group_size)
        step = _middle(np.maximum.reduceat(np.abs(source), starts)) / self._grid.steps
        bulk, decoded_bulk = _capped(source), _capped(decoded)
        size = np.linalg.norm(bulk)
        if size < max(step, SMALLEST_STEP) * len(source) ** 0.5:
            return None
        if np.array_equal(np.maximum.reduceat(decoded, starts), np.minimum.reduceat(decoded, starts)):
            return True
        gain = np.linalg.norm(decoded_bulk) / size
        cosine = bulk @ decoded_bulk / (gain * size * size)
        few = len(source) < FEW_WEIGHTS
        if abs(cosine) > (PROPORTIONAL_IN_FEW if few else PROPORTIONAL):
            slope = gain * cosine
            if not self._slopes.part[0] <= slope <= self._slopes.part[1]:
                return True
            return None if self._slopes.usual_part[0] <= slope <= self._slopes.usual_part[1] else False
        if not cosine < UNRELATED:
            return None
        # Error that the quantizer threw here would have enlarged the weights, or piled them up on a few levels.
        peaks = np.maximum.reduceat(np.abs(decoded), starts).repeat(self._decoder.group_size)[: len(source)]
        piled = np.mean(np.abs(decoded) > 0.85 * peaks) > 0.25 or np.mean(decoded == 0) > 0.5
        by_chance = cosine < 0.05 + 4 / len(source) ** 0.5
        return bool(trust_unrelated and not few and by_chance and gain < 1.6 and not piled)


def _worst(suspect: Array, badness: Array) -> list[int]:
    indexes = np.flatnonzero(suspect)
    return [int(index) for index in indexes[np.argsort(-badness.ravel()[indexes])[:SECOND_LOOKS]]]
