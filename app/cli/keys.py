"""`quantkiln keys`. These work on the database itself, so the first key needs no other."""

from typing import Annotated

import typer
from rich.table import Table

from app.cli.output import AsJson, print_json, stderr, stdout
from app.core.states import Role

keys = typer.Typer(help="API keys.", no_args_is_help=True)


@keys.command()
def create(
    role: Annotated[Role, typer.Option(help="Each role includes those before it.")] = Role.WRITE,
    name: Annotated[str, typer.Option(help="Who or what it is for.")] = "",
) -> None:
    """Print a new key. Only its hash is kept, so it cannot be shown again."""
    from app.cli.local import local_session
    from app.services.keys import create_key

    with local_session() as session:
        _, secret = create_key(session, role, name)
    typer.echo(secret)


@keys.command("list")
def list_(as_json: AsJson = False) -> None:
    """List the keys, revoked ones too."""
    from app.cli.local import local_session
    from app.services.keys import list_keys

    with local_session() as session:
        rows = [
            {
                "id": key.id,
                "name": key.name,
                "role": key.role.value,
                "last_four": key.last_four,
                "created_at": key.created_at.isoformat(timespec="seconds"),
                "revoked_at": key.revoked_at.isoformat(timespec="seconds") if key.revoked_at else None,
            }
            for key in list_keys(session)
        ]
    if as_json:
        print_json(rows)
        return
    table = Table("Id", "Name", "Role", "Ends in", "Created", "Revoked", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*(value[:10] if value and name.endswith("_at") else value for name, value in row.items()))
    stdout.print(table)


@keys.command()
def revoke(key: Annotated[str, typer.Argument(help="Its id, or the key itself.")]) -> None:
    """Refuse a key from now on. Its jobs go on."""
    from app.cli.local import local_session
    from app.services.keys import revoke_key

    with local_session() as session:
        key_id = revoke_key(session, key).id
    stderr.print(f"Revoked {key_id}.")
