"""Alembic's entry point. `quantkiln migrate` passes a connection; the `alembic` command uses the settings."""

from typing import Any, Literal

from alembic import context
from sqlalchemy import Connection, TypeDecorator

from app.db import sessions, webhooks  # noqa: F401  Their tables join the metadata.
from app.db.engine import Database
from app.db.models import Job
from app.settings import load_settings


def render_item(kind: str, item: Any, _context: Any) -> str | Literal[False]:
    """Write our column types as the plain types beneath them, so that migrations never import the application."""
    return f"sa.{item.impl!r}" if kind == "type" and isinstance(item, TypeDecorator) else False


def run(connection: Connection) -> None:
    context.configure(connection, target_metadata=Job.metadata, render_as_batch=True, render_item=render_item)
    with context.begin_transaction():
        context.run_migrations()


if given := context.config.attributes.get("connection"):
    run(given)
else:
    with Database(load_settings().database).writer.begin() as opened:
        run(opened)
