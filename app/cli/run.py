"""`quantkiln run`."""

from pathlib import Path
from typing import Annotated

import typer

from app.cli.output import AsJson, errors_as_json, print_json
from app.cli.plan import SpecFile


def run(
    spec_file: SpecFile,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="For the checkpoint.", show_default="out/JOB_ID"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a job and download its checkpoint: on QUANTKILN_URL, or else on this machine. Exits 0 if it succeeded."""
    from app.cli.runner import run_job
    from app.cli.summary import print_summary
    from app.core.spec.files import read_spec_file

    with errors_as_json(as_json):
        job, folder = run_job(read_spec_file(spec_file), output)
    if as_json:
        print_json(job)
    else:
        print_summary(job, folder)
    raise typer.Exit(0 if job["status"] == "succeeded" else 1)
