"""The charts that a job's reports give, for one build or for several."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from app.core.proof.benchmark import BenchmarkRow
from app.dashboard.charts import Chart, Point, Series
from app.dashboard.formats import compact, number
from app.dashboard.results import Results

_MEASURES: dict[str, tuple[str, str, Callable[[BenchmarkRow], float]]] = {
    "Throughput": ("Output tokens a second, all requests together", "tokens/s", lambda row: row.tokens_per_second),
    "Time to first token": ("Median, in milliseconds", "ms", lambda row: row.ttft_ms.p50),
    "Time between tokens": ("Median, in milliseconds", "ms", lambda row: row.itl_ms.p50),
}


def error_chart(builds: Sequence[Results]) -> Chart | None:
    series = []
    for index, build in enumerate(builds):
        layers = build.audit.layers if build.audit else []
        whole = [Point(at.layer, at.error, f"Layer {at.layer}: {at.error:.2%}") for at in layers]
        worst = [Point(at.layer, at.worst_error, f"{at.worst_module}: {at.worst_error:.2%}") for at in layers]
        if layers and len(builds) == 1:
            series += [Series("Whole layer", whole, 0), Series("Its worst module", worst, 1, dashed=True)]
        elif layers:
            series.append(Series(letter_of(index), whole, index))
    caption = "Distance of the decoded weights from the source's, over the source's norm"
    return Chart("Error per layer", caption, "Layer", series, lambda y: f"{y * 100:g}%") if series else None


def speed_charts(builds: Sequence[Results]) -> list[Chart]:
    """A curve for each build, layout and answer length in the concurrency sweep."""
    curves = []
    for index, build in enumerate(builds):
        alone = len(builds) == 1
        sweeps = _sweeps(build, with_original=alone)
        for position, (name, rows) in enumerate(sweeps.items()):
            if alone:
                curves.append((name or "Quantized", rows, position, rows[0].subject == "original"))
            else:
                curves.append((f"{letter_of(index)} {name}".strip(), rows, index, position > 0))
    charts = []
    for title, (caption, unit, measure) in _MEASURES.items() if curves else ():
        series = [
            Series(name, [_point(row, measure(row), unit) for row in rows], colour, dashed)
            for name, rows, colour, dashed in curves
        ]
        charts.append(Chart(title, caption, "Requests at once", series, compact, logarithmic_x=True))
    return charts


def letter_of(index: int) -> str:
    return chr(ord("A") + index)


def _sweeps(build: Results, with_original: bool) -> dict[str, list[BenchmarkRow]]:
    """Each is named by what sets it apart from the others."""
    rows = build.benchmark.rows if build.benchmark else []
    rows = [row for row in rows if row.workload is None and (with_original or row.subject == "quantized")]
    traits = [(row.subject.capitalize(), row.layout.describe(), f"{row.output_tokens} tokens out") for row in rows]
    varies = [len(set(column)) > 1 for column in zip(*traits, strict=True)]
    sweeps = defaultdict(list)
    for row, own in zip(rows, traits, strict=True):
        sweeps[", ".join(trait for trait, shown in zip(own, varies, strict=True) if shown)].append(row)
    return sweeps


def _point(row: BenchmarkRow, value: float, unit: str) -> Point:
    note = f"{number(value)} {unit} with {row.concurrency} at once{', saturated' * row.saturated}"
    return Point(row.concurrency, value, note, hollow=row.saturated)
