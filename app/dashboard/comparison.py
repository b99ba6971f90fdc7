"""Several builds, row by row."""

from collections.abc import Sequence
from dataclasses import dataclass

from app.core.proof.evaluation import SUITE_TITLES
from app.core.text import format_bytes
from app.dashboard.formats import duration, number
from app.dashboard.results import Results

NOT_MEASURED = "not measured"


@dataclass(frozen=True)
class Row:
    name: str
    cells: list[str]

    @property
    def differs(self) -> bool:
        return len(set(self.cells)) > 1


def compare(builds: Sequence[Results]) -> dict[str, list[Row]]:
    """By section. A row that no build has is left out, and a build that lacks a row says so."""
    sections = {"Recipe": _recipe, "Result": _result, "Quality": _quality, "Speed": _speed, "Coding scores": _scores}
    table = {}
    for title, describe in sections.items():
        columns = [describe(build) for build in builds]
        names = dict.fromkeys(name for column in columns for name, value in column.items() if value)
        table[title] = [Row(name, [column.get(name) or NOT_MEASURED for column in columns]) for name in names]
    return {title: rows for title, rows in table.items() if rows}


def caveats(builds: Sequence[Results]) -> list[str]:
    """Why figures in one row may not be comparable."""
    conditions: dict[str, set[object]] = {
        "They have different source models": {build.job.plan.source.fingerprint for build in builds},
        "Their quality was measured on different held-out tokens": {
            build.calibration.held_out_sha256 for build in builds if build.calibration and build.verification
        },
        "Their speed was measured on different engines or hardware": {
            (report.engine, report.engine_version, report.gpu) for build in builds if (report := build.benchmark)
        },
    }
    return [f"{caveat}." for caveat, values in conditions.items() if len(values) > 1]


def _recipe(build: Results) -> dict[str, str | None]:
    plan, data = build.job.plan, build.calibration or build.job.spec.calibration
    return {
        "Model": plan.source.id,
        "Method": plan.assignment.label,
        "Backend": plan.backend,
        "Quantized": f"{plan.modules.quantized:,} modules, {plan.modules.parameter_share:.1%} of parameters",
        "Calibration": f"{data.samples:,} x {data.max_length:,} tokens of {data.dataset}",
        "Saved as": f"{plan.output.format}, {plan.save_format}",
    }


def _result(build: Results) -> dict[str, str | None]:
    size, audit = build.size, build.audit
    seconds = build.quantization.seconds if build.quantization else None
    return {
        "Weights": f"{format_bytes(size)}, {size / build.job.plan.source.bytes:.0%} of the original" if size else None,
        "Time to quantize": duration(seconds) if seconds else None,
        "Audit": ("passed" if audit.passed else "failed") if audit else "not run",
        "Weight error": _figure(audit.error, ".2%") if audit else None,
    }


def _quality(build: Results) -> dict[str, str | None]:
    report = build.verification
    if report is None:
        return {"Gate": "not run"}
    interval = report.perplexity_ratio_interval
    return {
        "Gate": "passed" if report.passed else "failed",
        "Engine": f"{report.engine} {report.engine_version}",
        "Arithmetic that ran": report.verified,
        "Perplexity": _figure(report.perplexity, ",.3f"),
        "Perplexity ratio": _figure(report.perplexity_ratio, ".3f"),
        "Its 95% interval": f"{interval[0]:.3f} to {interval[1]:.3f}" if interval else None,
        "Top-1 agreement": _figure(report.top1_agreement, ".1%"),
        "KL divergence": _figure(report.kl_divergence, ".4f"),
    }


def _speed(build: Results) -> dict[str, str | None]:
    report, peak = build.benchmark, build.peak
    if report is None or peak is None:
        return {}
    lightest = min((row for row in report.rows if row.subject == "quantized"), key=lambda row: row.concurrency)
    load = f"with {lightest.concurrency} at once"
    return {
        "Measured in": f"{report.engine} on {report.gpu or 'a CPU'}",
        "Peak throughput": f"{number(peak.tokens_per_second)} tokens/s with {peak.concurrency} at once",
        "Each request": f"{number(lightest.tokens_per_second_per_request)} tokens/s {load}",
        "First token, p50": f"{number(lightest.ttft_ms.p50)} ms {load}",
    }


def _scores(build: Results) -> dict[str, str | None]:
    return {
        f"{SUITE_TITLES[score.suite]}, {score.mode}": (
            f"{score.pass_at_1:.1%} ({score.interval[0]:.1%} to {score.interval[1]:.1%}) on {score.tasks} tasks"
        )
        for score in (build.evaluation.rows if build.evaluation else [])
        if score.subject == "quantized"
    }


def _figure(value: float | None, style: str) -> str | None:
    return None if value is None else format(value, style)
