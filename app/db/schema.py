"""Bringing a database to the schema that this version expects."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import func, select
from sqlalchemy.exc import DBAPIError

from app.core.errors import QuantkilnError
from app.db.engine import Database

_MIGRATION_LOCK = 0x716B696C6E


def alembic_config() -> Config:
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "migrations"
    folder = in_wheel if (in_wheel / "env.py").exists() else package.parent / "migrations"
    config = Config()
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    return config


def is_current(database: Database) -> bool:
    scripts = ScriptDirectory.from_config(alembic_config())
    try:
        with database.engine.connect() as connection:
            revision = MigrationContext.configure(connection).get_current_revision()
    except DBAPIError as error:
        message = f"The database cannot be opened: {str(error.orig).splitlines()[0]}"
        raise QuantkilnError("database_unavailable", message, "Check QUANTKILN_DATABASE_URL.") from None
    if revision and revision not in {script.revision for script in scripts.walk_revisions()}:
        message = f"The database has schema {revision}, which a newer Quantkiln wrote."
        raise QuantkilnError("schema_too_new", message, "Upgrade Quantkiln, or restore a backup.")
    return revision == scripts.get_current_head()


def migrate(database: Database) -> None:
    """Safe to run from several processes at once."""
    if is_current(database):
        return
    config = alembic_config()
    with database.writer.begin() as connection:
        if not database.is_sqlite:
            connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        config.attributes["connection"] = connection
        command.upgrade(config, "head")


def require_schema(database: Database) -> None:
    """SQLite is migrated on the spot. A shared database is changed only when its operator says so."""
    if database.is_sqlite:
        migrate(database)
    elif not is_current(database):
        raise QuantkilnError("schema_outdated", "The database's schema is out of date.", "Run `quantkiln migrate`.")
