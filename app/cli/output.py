"""What commands print. Text from models, specs and logs is never read as markup."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from app.core.errors import Problem, QuantkilnError

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value, and everything else on standard error.")]

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2))


def print_problems(problems: Iterable[Problem], label: str = "error", console: Console = stderr) -> None:
    style = "bold red" if label == "error" else "bold yellow"
    for problem in problems:
        heading = Text.assemble((label, style), (f" [{problem.code}] ", "dim"), problem.message)
        console.print(heading, f"  {problem.hint}", sep="\n", soft_wrap=True)


def facts_table() -> Table:
    """Two columns: a label, and what it labels."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    return table


@contextmanager
def errors_as_json(as_json: bool) -> Iterator[None]:
    """With --json, standard output holds one JSON value even when the command fails."""
    try:
        yield
    except QuantkilnError as error:
        if as_json:
            print_json({"error": error.problem.model_dump(), "problems": [p.model_dump() for p in error.problems]})
        raise
