"""`quantkiln`."""

import sys
from typing import Annotated

import typer

from app import __version__
from app.cli.audit import audit
from app.cli.datasets import datasets
from app.cli.doctor import doctor
from app.cli.jobs import jobs
from app.cli.keys import keys
from app.cli.output import print_problems
from app.cli.plan import plan
from app.cli.prune import prune
from app.cli.run import run
from app.cli.serve import api, migrate, up, worker
from app.core.errors import QuantkilnError

cli = typer.Typer(name="quantkiln", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
cli.command()(plan)
cli.command()(run)
cli.command()(audit)
cli.command()(up)
cli.add_typer(jobs, name="jobs")
cli.add_typer(keys, name="keys")
cli.add_typer(datasets, name="datasets")
for command in (migrate, api, worker, doctor, prune):
    cli.command(rich_help_panel="Production")(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(__version__)
        raise typer.Exit


@cli.callback()
def _options(
    _version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A model and a spec in, a checkpoint proved to serve out."""


def main() -> None:
    try:
        cli(prog_name="quantkiln")
    except QuantkilnError as error:
        print_problems(error.problems)
        sys.exit(1)
