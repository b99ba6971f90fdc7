"""`quantkiln audit`: anybody's checkpoint against its source, with no server."""

from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress
from rich.text import Text

from app.cli.output import AsJson, facts_table, print_json, print_problems, stderr, stdout
from app.core.audit.report import AuditReport
from app.core.errors import Problem
from app.core.text import format_bytes


def audit(
    checkpoint: Annotated[Path, typer.Argument(metavar="DIR", help="A GPTQ or compressed-tensors checkpoint.")],
    source: Annotated[Path, typer.Option(metavar="DIR", help="The model that it was made from.")],
    wrapper_from: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The model that lent it a vision tower or MTP tensors.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check every tensor, scale and file of a quantized checkpoint. Exits with 1 unless it passes."""
    from app.core.audit import run  # Other commands should not wait for NumPy.

    with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        task = bar.add_task("Auditing", total=None)
        report = run.audit(
            checkpoint,
            source,
            wrapper=wrapper_from,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        _show(report)
    raise typer.Exit(0 if report.passed else 1)


def _show(report: AuditReport) -> None:
    for finding in report.findings:
        problem = Problem(code=finding.code, message=finding.message, hint=finding.hint)
        print_problems([problem], finding.severity, stdout)
    if report.layers:
        worst = max(report.layers, key=lambda layer: layer.worst_error)
        table = facts_table()
        table.add_row("Format", "; ".join(report.formats))
        table.add_row("Quantized", f"{report.quantized_modules:,} modules")
        table.add_row("Untouched", f"{report.untouched_tensors:,} tensors")
        table.add_row("Size", f"{format_bytes(report.checkpoint_bytes)}, from {format_bytes(report.source_bytes)}")
        table.add_row("Weight error", "not finite" if report.error is None else f"{report.error:.1%}")
        table.add_row("Worst module", f"{worst.worst_error:.1%} in {worst.worst_module}")
        if limits := report.wider_limits:
            count = limits.clipped_modules + limits.shifted_modules
            table.add_row("Wider limits", f"{count:,} modules, as the config declares {', '.join(limits.recipe)}")
        stdout.print(table)
    errors = sum(finding.severity == "error" for finding in report.findings)
    verdict = Text("Passed", "bold green") if report.passed else Text("Failed", "bold red")
    counts = f" in {report.seconds:.1f} s. Errors: {errors}. Warnings: {len(report.findings) - errors}."
    stdout.print(verdict + Text(counts))
