"""Checks of the settings and the outside systems. They migrate nothing, and leave nothing in the store."""

import difflib
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from app.broker import Broker
from app.core.checks import Caution, Check, run_check
from app.core.errors import QuantkilnError
from app.core.hardware import Stage
from app.core.sandbox import BWRAP_VARIABLE
from app.core.text import format_bytes
from app.db.base import new_id
from app.db.engine import Database
from app.db.schema import is_current
from app.services.context import open_database
from app.services.keys import list_keys
from app.services.workers import live_workers
from app.settings import PREFIX, Settings, reveal
from app.storage import StorageError, open_store

_LITTLE_DISK = 5 * 2**30


def check_variables() -> str:
    names = (field.validation_alias or PREFIX + name.upper() for name, field in Settings.model_fields.items())
    known = [*map(str, names), BWRAP_VARIABLE]
    if unknown := sorted(name for name in os.environ if name.startswith(PREFIX) and name not in known):
        nearest = difflib.get_close_matches(unknown[0], known, n=1, cutoff=0)[0]
        raise Caution(f"No such setting, so it has no effect: {', '.join(unknown)}.", f"Did you mean {nearest}?")
    return "Every QUANTKILN_ variable is known and valid."


def check_service(settings: Settings, *, is_api: bool) -> Iterator[Check]:
    yield (home := run_check("home", lambda: _home(settings), "Set QUANTKILN_HOME to a writable folder."))
    if home.status == "failed":
        return
    yield (database := run_check("database", lambda: _database(settings), "Check QUANTKILN_DATABASE_URL."))
    yield run_check("broker", lambda: _broker(settings), "Check QUANTKILN_BROKER_URL, and that Redis is running.")
    yield run_check("storage", lambda: _storage(settings), "Check QUANTKILN_STORAGE_URL.")
    yield run_check("hub", lambda: _hub(settings))
    if is_api:
        yield run_check("local_roots", lambda: _local_roots(settings))
    if is_api and database.status == "ok":
        opened = open_database(settings)
        yield run_check("keys", lambda: _keys(opened))
        yield run_check("workers", lambda: _workers(opened))
        opened.engine.dispose()


def _home(settings: Settings) -> str:
    settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=settings.home):
        free = shutil.disk_usage(settings.home).free
    message = f"{settings.home} has {format_bytes(free)} free."
    if free < _LITTLE_DISK:
        raise Caution(message, "Free some space, or move QUANTKILN_HOME. A plan says how much a job needs.")
    return message


def _database(settings: Settings) -> str:
    database = open_database(settings)
    try:
        if is_current(database):
            return f"{'SQLite' if database.is_sqlite else 'PostgreSQL'}, with this version's schema."
    finally:
        database.engine.dispose()
    if database.is_sqlite:
        raise Caution("The SQLite database is new or out of date.", "The next start migrates it.")
    raise QuantkilnError("schema_outdated", "The database's schema is out of date.", "Run `quantkiln migrate`.")


def _broker(settings: Settings) -> str:
    with closing(Broker(settings.broker)) as broker:
        broker.check()
    return "Redis answers." if settings.broker.startswith("redis") else "SQLite, for workers on this machine."


def _storage(settings: Settings) -> str:
    store, prefix, content = open_store(settings.storage), f"probes/{new_id('probe')}", b"quantkiln doctor"
    store.check()
    with tempfile.TemporaryDirectory(dir=settings.home) as folder:
        (path := Path(folder, "probe")).write_bytes(content)
        store.put(f"{prefix}/file", path, lambda _: None)
        try:
            if b"".join(store.stream(f"{prefix}/file", 0, len(content))) != content:
                raise StorageError("a file came back changed.")
        finally:
            store.delete(prefix)
    return f"{settings.storage} can be written, read and cleared."


def _hub(settings: Settings) -> str:
    from huggingface_hub import constants, get_session

    token, without = reveal(settings.hf_token), "Without the Hub, jobs need local folders and data."
    if constants.HF_HUB_OFFLINE:
        raise Caution("HF_HUB_OFFLINE is set.", without)
    try:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        status = get_session().get(f"{constants.ENDPOINT}/api/whoami-v2", headers=headers, timeout=10).status_code
    except Exception as error:  # huggingface_hub 1 and 2 have different HTTP clients.
        raise Caution(f"{constants.ENDPOINT} does not answer ({type(error).__name__}).", without) from None
    if token and status == 401:
        raise QuantkilnError("invalid_setting", "The Hub rejects HF_TOKEN.", "Make a new token, or unset it.")
    if status >= 500 or (token and status != 200):
        raise Caution(f"{constants.ENDPOINT} answered HTTP {status}, so access could not be checked.", "Try again.")
    return f"{constants.ENDPOINT} " + ("accepts HF_TOKEN." if token else "answers. Gated models need HF_TOKEN.")


def _local_roots(settings: Settings) -> str:
    roots, hint = settings.local_roots, "Correct QUANTKILN_LOCAL_ROOTS."
    if unreadable := [str(root) for root in roots if not os.access(root, os.R_OK)]:
        raise QuantkilnError("invalid_setting", f"Cannot be read: {', '.join(unreadable)}.", hint)
    if wide := [str(root) for root in roots if settings.home.resolve().is_relative_to(root.resolve())]:
        raise Caution(f"{wide[0]} holds QUANTKILN_HOME, so a spec can name the service's own files.", hint)
    return ", ".join(map(str, roots)) or "None, so specs can name no path."


def _keys(database: Database) -> str:
    with database.read() as session:
        roles = Counter(key.role for key in list_keys(session) if key.revoked_at is None)
    if not roles:
        raise Caution("There is no key.", "Make one with `quantkiln keys create --role admin`.")
    return ", ".join(f"{count} {role}" for role, count in sorted(roles.items()))


def _workers(database: Database) -> str:
    with database.read() as session:
        pools = Counter(worker.facts.pool for worker in live_workers(session) if not worker.only_key_id)
    if empty := [pool for pool in Stage if not pools[pool]]:
        hint = f"Start `quantkiln up`, or `quantkiln worker --pool {empty[0]}`."
        raise Caution(f"No {' or '.join(empty)} worker is running.", hint)
    return ", ".join(f"{pools[pool]} {pool}" for pool in Stage)
