"""`quantkiln plan`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from app.cli.output import AsJson, print_json
from app.core.errors import QuantkilnError

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A spec, as YAML or JSON.")]


def plan(spec_file: SpecFile, as_json: AsJson = False) -> None:
    """Show what a job would do and need, without downloading weights. Exits 1 on problems."""
    from app.cli.plan_table import print_plan
    from app.core.plan.types import Plan
    from app.core.spec.files import read_spec_file
    from app.settings import load_settings, reveal

    try:
        settings, spec = load_settings(), read_spec_file(spec_file)
        if settings.url:
            from app.cli.client import Client

            with closing(Client.from_settings(settings)) as client:
                result = Plan.model_validate(client.plan(spec))
        else:
            from app.services.planning import Surroundings, assess

            result = assess(spec, Surroundings(token=reveal(settings.hf_token))).plan
    except QuantkilnError as error:
        result = Plan(problems=error.problems)
    if as_json:
        print_json(result.model_dump(mode="json"))
    else:
        print_plan(result)
    raise typer.Exit(1 if result.problems else 0)
