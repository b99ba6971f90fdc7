"""Connections and transactions."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, Engine, create_engine, event, func, make_url, select
from sqlalchemy.engine import URL
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from sqlalchemy.orm import Session

from app.core.errors import QuantkilnError
from app.db.base import utcnow

_SQLITE_BUSY_SECONDS = 30
_POOL = {"pool_size": 5, "max_overflow": 20}


class Database:
    def __init__(self, url: str, stall_seconds: float = 60) -> None:
        """`stall_seconds` is how long PostgreSQL lets a frozen process sit on its locks."""
        try:
            parsed = make_url(url)
        except (ArgumentError, ValueError):
            parsed = URL.create("unknown")
        self.is_sqlite = parsed.get_backend_name() == "sqlite"
        if self.is_sqlite:
            self.engine = _sqlite_engine(parsed)
        elif parsed.get_backend_name() in ("postgres", "postgresql"):
            self.engine = _postgres_engine(parsed, stall_seconds)
        else:
            hint = "Use postgresql://USER:PASSWORD@HOST/NAME or sqlite:////PATH."
            raise QuantkilnError("invalid_setting", "QUANTKILN_DATABASE_URL is not a supported URL.", hint)
        self.writer = self.engine.execution_options(writes=True)

    @contextmanager
    def read(self) -> Iterator[Session]:
        """A session that sees one snapshot and never waits for a writer."""
        with Session(self.engine) as session:
            if not self.is_sqlite:
                session.connection(execution_options={"isolation_level": "REPEATABLE READ"})
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """A transaction, committed on leaving. Keep it short: on SQLite it shuts out every other writer."""
        with Session(self.writer, expire_on_commit=False) as session, session.begin():
            yield session


def database_now(session: Session) -> datetime:
    """Leases are timed by the database's clock, so that the machines' clocks need not agree."""
    if session.get_bind().dialect.name == "sqlite":
        return utcnow()
    now: datetime = session.execute(select(func.clock_timestamp())).scalar_one()
    return now


def is_outage(error: Exception) -> bool:
    """Whether the same transaction may succeed later."""
    dropped = isinstance(error, DBAPIError) and error.connection_invalidated
    return dropped or isinstance(error, OperationalError | InterfaceError | PoolTimeoutError)


def _sqlite_engine(url: URL) -> Engine:
    engine = create_engine(url, connect_args={"timeout": _SQLITE_BUSY_SECONDS}, hide_parameters=True, **_POOL)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _record: Any) -> None:
        connection.isolation_level = None  # Or the driver would begin transactions itself, and too late.
        _enter_wal_mode(connection)
        connection.execute("PRAGMA foreign_keys = ON")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")

    return engine


def _enter_wal_mode(connection: sqlite3.Connection) -> None:
    # Changing the journal mode ignores the busy timeout, and several processes may meet a new file at once.
    deadline = time.monotonic() + _SQLITE_BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def _postgres_engine(url: URL, stall_seconds: float) -> Engine:
    options = f"{url.query.get('options', '')} -c idle_in_transaction_session_timeout={stall_seconds * 1000:.0f}"
    defaults = {"connect_timeout": "10", "keepalives_idle": "30", "tcp_user_timeout": "30000"}
    url = url.set(drivername="postgresql+psycopg", query={**defaults, **url.query, "options": options})
    try:
        return create_engine(url, pool_pre_ping=True, hide_parameters=True, **_POOL)
    except ImportError:
        hint = "Install Quantkiln with its `postgres` extra."
        raise QuantkilnError("missing_dependency", "The PostgreSQL driver is not installed.", hint) from None
