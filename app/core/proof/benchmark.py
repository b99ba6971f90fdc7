"""The `benchmark` report, and what follows from its rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field

from app.core.fields import Record
from app.core.proof.verification import Engine
from app.core.spec.proof import Layout, WorkloadName
from app.core.workloads import Point

Subject = Literal["quantized", "original"]

# A point is saturated when, since the one before, throughput grew by less than this for each doubling of the load.
SATURATION_GAIN = 1.15


class Percentiles(Record):
    p50: float
    p95: float
    p99: float

    @classmethod
    def in_milliseconds(cls, seconds: Sequence[float]) -> "Percentiles":
        p50, p95, p99 = (round(float(value) * 1000, 2) for value in np.percentile(seconds, [50, 95, 99]))
        return cls(p50=p50, p95=p95, p99=p99)


class BenchmarkRow(Record):
    subject: Subject = "quantized"
    layout: Layout = Layout()
    workload: WorkloadName | None = None
    """Null in the concurrency sweep."""
    concurrency: int
    requests: int
    input_tokens: int
    """The mean of a request."""
    output_tokens: int
    tokens_per_second: float
    """Output tokens of all requests together."""
    tokens_per_second_per_request: float
    """A request's output tokens over its mean duration, the wait for the first one included."""
    tokens_per_second_per_gpu: float | None = None
    """Null on a CPU."""
    ttft_ms: Percentiles
    """Time to the first token."""
    itl_ms: Percentiles
    """Time between tokens."""
    saturated: bool = False
    speedup: float | None = None
    """`tokens_per_second` over the original's at the same point."""


class BenchmarkReport(Record):
    engine: Engine
    engine_version: str
    tool: str
    """What made the load."""
    gpu: str | None = None
    rows: list[BenchmarkRow] = Field(default_factory=list)
    best_for_latency: Layout | None = None
    """Of several layouts, the one with the fastest request at the lowest concurrency."""
    best_for_throughput: Layout | None = None
    """Of several layouts, the one with the most tokens a second in all."""
    not_measured: list[str] = Field(default_factory=list)
    """What the spec asked for and this worker could not do, with the reason."""


@dataclass(frozen=True)
class Timing:
    """One request, in seconds."""

    input_tokens: int
    output_tokens: int
    first_token: float
    gaps: Sequence[float]


def row_of(point: Point, timings: Sequence[Timing], seconds: float) -> BenchmarkRow:
    generated = sum(timing.output_tokens for timing in timings)
    waited = sum(timing.first_token + sum(timing.gaps) for timing in timings)
    return BenchmarkRow(
        workload=point.workload,
        concurrency=point.concurrency,
        requests=len(timings),
        input_tokens=round(sum(timing.input_tokens for timing in timings) / len(timings)),
        output_tokens=round(generated / len(timings)),
        tokens_per_second=round(generated / seconds, 2),
        tokens_per_second_per_request=round(generated / waited, 2),
        ttft_ms=Percentiles.in_milliseconds([timing.first_token for timing in timings]),
        # A very short answer can arrive as one chunk.
        itl_ms=Percentiles.in_milliseconds([gap for timing in timings for gap in timing.gaps] or [0]),
    )


def conclude(report: BenchmarkReport) -> BenchmarkReport:
    """Fill in saturation, speed-ups and the best layouts."""
    rows = [
        row.model_copy(update={"saturated": _saturated(row, report.rows), "speedup": _speedup(row, report.rows)})
        for row in report.rows
    ]
    update: dict[str, object] = {"rows": rows}
    sweep = [row for row in rows if row.subject == "quantized" and row.workload is None]
    if len({row.layout for row in sweep}) > 1:
        lightest = min((row.concurrency, -row.output_tokens) for row in sweep)
        light = [row for row in sweep if (row.concurrency, -row.output_tokens) == lightest]
        update["best_for_latency"] = max(light, key=lambda row: row.tokens_per_second_per_request).layout
        update["best_for_throughput"] = max(sweep, key=lambda row: row.tokens_per_second).layout
    return report.model_copy(update=update)


def _alike(row: BenchmarkRow, rows: Sequence[BenchmarkRow], subject: Subject) -> list[BenchmarkRow]:
    series = (subject, row.layout, row.workload, row.output_tokens)
    return [other for other in rows if (other.subject, other.layout, other.workload, other.output_tokens) == series]


def _saturated(row: BenchmarkRow, rows: Sequence[BenchmarkRow]) -> bool:
    lighter = [other for other in _alike(row, rows, row.subject) if other.concurrency < row.concurrency]
    if not lighter:
        return False
    before = max(lighter, key=lambda other: other.concurrency)
    doublings = math.log2(row.concurrency / before.concurrency)
    return row.tokens_per_second < before.tokens_per_second * math.pow(SATURATION_GAIN, doublings)


def _speedup(row: BenchmarkRow, rows: Sequence[BenchmarkRow]) -> float | None:
    if row.subject == "quantized":
        for original in _alike(row, rows, "original"):
            if original.concurrency == row.concurrency and original.tokens_per_second:
                return round(row.tokens_per_second / original.tokens_per_second, 2)
    return None
