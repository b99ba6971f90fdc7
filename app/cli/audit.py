"""`quantkiln audit`: anybody's checkpoint against its source, with no server."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from app.core.audit.report import AuditReport
from app.core.text import format_bytes


def audit(
    checkpoint: Annotated[Path, typer.Argument(metavar="DIR", help="A GPTQ or compressed-tensors checkpoint.")],
    source: Annotated[Path, typer.Option(metavar="DIR", help="The model that it was made from.")],
    wrapper_from: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The model that lent it a vision tower or MTP tensors.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole report as JSON.")] = False,
) -> None:
    """Check every tensor, scale and file of a quantized checkpoint. Exits with 1 unless it passes."""
    from app.core.audit import run  # Other commands should not wait for NumPy.

    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("Auditing", total=None)
        report = run.audit(
            checkpoint,
            source,
            wrapper=wrapper_from,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    if as_json:
        typer.echo(report.model_dump_json(indent=2))
    else:
        _show(report, Console(highlight=False, markup=False, emoji=False))
    raise typer.Exit(0 if report.passed else 1)


def _show(report: AuditReport, console: Console) -> None:
    for finding in report.findings:
        label = (f"{finding.severity} ", "bold red" if finding.severity == "error" else "bold yellow")
        console.print(Text.assemble(label, (finding.code, "bold"), ": ", finding.message), soft_wrap=True)
        console.print(Text(f"  {finding.hint}\n", style="dim"), soft_wrap=True)
    if report.layers:
        worst = max(report.layers, key=lambda layer: layer.worst_error)
        table = Table.grid(padding=(0, 2))
        table.add_row("Format", "; ".join(report.formats))
        table.add_row("Quantized", f"{report.quantized_modules:,} modules")
        table.add_row("Untouched", f"{report.untouched_tensors:,} tensors")
        table.add_row("Size", f"{format_bytes(report.checkpoint_bytes)}, from {format_bytes(report.source_bytes)}")
        table.add_row("Weight error", "not finite" if report.error is None else f"{report.error:.1%}")
        table.add_row("Worst module", f"{worst.worst_error:.1%} in {worst.worst_module}")
        console.print(table, "", sep="\n")
    errors = sum(finding.severity == "error" for finding in report.findings)
    verdict = Text("Passed", "bold green") if report.passed else Text("Failed", "bold red")
    counts = f" in {report.seconds:.1f} s. Errors: {errors}. Warnings: {len(report.findings) - errors}."
    console.print(verdict + Text(counts))
