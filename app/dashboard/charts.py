"""Line charts, laid out in percentages so that they fill any width while their text keeps its size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_MOST_X_TICKS = 9


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    note: str
    hollow: bool = False


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    colour: int
    dashed: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x_title: str
    series: Sequence[Series]
    y_format: Callable[[float], str]
    logarithmic_x: bool = False

    @property
    def x_ticks(self) -> list[float]:
        """The measured values, without those that would crowd their neighbour."""
        ticks: list[float] = []
        for x in sorted({point.x for series in self.series for point in series.points}):
            if not ticks or self._share(x) - self._share(ticks[-1]) >= 0.9 / _MOST_X_TICKS:
                ticks.append(x)
        return ticks

    @property
    def y_ticks(self) -> list[float]:
        """Round values from zero, so that a small difference looks small."""
        highest = max(point.y for series in self.series for point in series.points) or 1
        power = 10.0 ** math.floor(math.log10(highest / 5))
        step = next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor * 5 >= highest)
        return [step * index for index in range(math.ceil(highest / step) + 1)]

    def place(self, series: Series) -> list[tuple[str, str, Point]]:
        top = self.y_ticks[-1]
        ends = self._ends()
        return [
            (_across(self._share(p.x, ends)), _down(p.y / top), p) for p in sorted(series.points, key=lambda p: p.x)
        ]

    def x_at(self, x: float) -> str:
        return _across(self._share(x))

    def y_at(self, y: float) -> str:
        return _down(y / self.y_ticks[-1])

    def _ends(self) -> tuple[float, float]:
        values = [point.x for series in self.series for point in series.points]
        return min(values), max(values)

    def _share(self, x: float, ends: tuple[float, float] | None = None) -> float:
        low, high, at = (math.log(value) if self.logarithmic_x else value for value in (*(ends or self._ends()), x))
        return (at - low) / (high - low) if high > low else 0.5


def _across(share: float) -> str:
    return f"{2 + 96 * share:.2f}%"


def _down(share: float) -> str:
    return f"{100 - 100 * share:.2f}%"
