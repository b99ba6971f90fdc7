"""The card's section on the benchmark."""

from collections.abc import Sequence

from app.core.card.markdown import bullets, section, table, text
from app.core.card.quality import NOT_MEASURED
from app.core.proof.benchmark import BenchmarkReport, BenchmarkRow, Percentiles


def speed_section(report: BenchmarkReport | None) -> str:
    if report is None:
        return section("Speed", NOT_MEASURED)
    rows = [row for row in report.rows if row.subject == "quantized"]
    sweep = [row for row in rows if row.workload is None]
    workloads = [row for row in rows if row.workload]
    method = (
        f"Output tokens a second on {text(report.gpu) if report.gpu else 'a CPU'}, in {report.engine} "
        f"{text(report.engine_version)}, measured by {text(report.tool)}. Times are p50 / p95 / p99, in milliseconds."
    )
    return section(
        "Speed",
        method if rows else NOT_MEASURED,
        _points(report, sweep),
        section("Workloads", _points(report, workloads), level=3) if workloads else None,
        _layouts(report, sweep),
        bullets(f"Not measured: {text(item)}" for item in report.not_measured),
    )


def _points(report: BenchmarkReport, rows: Sequence[BenchmarkRow]) -> str:
    show_layout = any(row.layout.gpus > 1 for row in rows)
    originals = {_point(row): row.tokens_per_second for row in report.rows if row.subject == "original"}
    return table(
        [
            {
                "Workload": row.workload,
                "Layout": row.layout.describe() if show_layout else None,
                "Requests at once": None if row.workload else f"{row.concurrency}{' (saturated)' * row.saturated}",
                "Tokens in, out": f"{row.input_tokens:,}, {row.output_tokens:,}",
                "Tokens/s each": _rate(row.tokens_per_second_per_request),
                "Tokens/s in all": None if row.workload else _rate(row.tokens_per_second),
                "Per GPU": None if row.workload else _rate(row.tokens_per_second_per_gpu),
                "First token": _times(row.ttft_ms),
                "Between tokens": _times(row.itl_ms),
                "Original, in all": _rate(originals.get(_point(row))),
                "Speed-up": f"{row.speedup:.2f}x" if row.speedup else None,
            }
            for row in rows
        ]
    )


def _layouts(report: BenchmarkReport, sweep: Sequence[BenchmarkRow]) -> str | None:
    layouts = list(dict.fromkeys(row.layout for row in sweep))
    if len(layouts) < 2:
        return None
    winners = {"latency": report.best_for_latency, "throughput": report.best_for_throughput}
    rows = []
    for layout in layouts:
        peak = max((row for row in sweep if row.layout == layout), key=lambda row: row.tokens_per_second)
        rows.append(
            {
                "Layout": layout.describe(),
                "GPUs": str(layout.gpus),
                "Peak tokens/s": _rate(peak.tokens_per_second),
                "Per GPU": _rate(peak.tokens_per_second_per_gpu),
                "Best for": " and ".join(goal for goal, winner in winners.items() if winner == layout),
            }
        )
    return section("Layouts", table(rows), level=3)


def _point(row: BenchmarkRow) -> object:
    return row.layout, row.workload, row.concurrency, row.output_tokens


def _rate(value: float | None) -> str | None:
    return None if value is None else _figure(value)


def _times(times: Percentiles) -> str:
    return " / ".join(map(_figure, (times.p50, times.p95, times.p99)))


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
