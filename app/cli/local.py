"""Opening the configured database from a command."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy.orm import Session

from app.db.schema import require_schema
from app.services.context import open_database
from app.settings import load_settings


@contextmanager
def local_session() -> Iterator[Session]:
    database = open_database(load_settings())
    require_schema(database)
    with database.write() as session:
        yield session
