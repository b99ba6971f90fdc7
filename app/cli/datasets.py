"""`quantkiln datasets`: see what calibration would read from a file."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from app.core.datasets import DatasetFile, Sample
from app.core.datasets.facts import facts_of
from app.core.datasets.samples import as_row

datasets = typer.Typer(help="Calibration files.", no_args_is_help=True)


@datasets.command()
def inspect(
    file: Annotated[Path, typer.Argument(help="JSON Lines, JSON, CSV, TSV, Parquet or text, gzipped or not.")],
    column: Annotated[str | None, typer.Option(help="The column to read, as in calibration.column.")] = None,
) -> None:
    """Print the samples that a file yields, one JSON value a line, and a summary on standard error."""
    dataset = DatasetFile(file, column)

    def printed() -> Iterator[Sample]:
        for sample in dataset:
            # ASCII, so that no terminal encoding can fail and no character can pass for a line end.
            sys.stdout.write(json.dumps(as_row(sample), default=str) + "\n")
            yield sample

    facts = facts_of(dataset, printed())
    sys.stdout.flush()
    for note in facts.notes:
        typer.echo(f"Warning: {note}", err=True)
    typer.echo(f"Samples: {facts.rows:,} ({facts.kind}). Tokens: about {facts.estimated_tokens:,}.", err=True)
