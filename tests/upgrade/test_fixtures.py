"""What each released version wrote must open in this one, read the same, and go on working."""

import json
import subprocess
import tarfile
from contextlib import contextmanager

import pytest
from alembic import command
from sqlalchemy import MetaData, create_engine, select, text, update

from app.core.states import JobStatus
from app.dashboard.access import SESSION_COOKIE
from app.db.base import utcnow
from app.db.engine import Database
from app.db.models import StageRun
from app.db.schema import alembic_config
from app.services import leases
from app.services.keys import authenticate
from app.services.sessions import open_session
from tests.support.kiln import open_kiln
from tests.upgrade.write_fixture import FIXTURES, reading_of
from tests.webhooks.calls import hub_signature


def restore_into_postgres(source, url):
    """Under the schema of the version that wrote it, so that the later migrations run on its rows."""
    sqlite, postgres, config = create_engine(f"sqlite:///{source}"), Database(url), alembic_config()
    with sqlite.connect() as old, postgres.writer.begin() as new:
        config.attributes["connection"] = new
        command.upgrade(config, old.scalar(text("SELECT version_num FROM alembic_version")))
        (schema := MetaData()).reflect(new, only=lambda name, _: name != "alembic_version")
        new.execute(text("SET LOCAL TIME ZONE 'UTC'"))
        for table in schema.sorted_tables:
            for row in old.execute(select(table)).mappings():
                new.execute(table.insert().values({name: v for name, v in row.items() if v is not None}))
            if (serial := table.autoincrement_column) is not None:
                sequence = f"pg_get_serial_sequence('{table.name}', '{serial.name}')"
                new.execute(text(f"SELECT setval({sequence}, max({serial.name})) FROM {table.name}"))
    sqlite.dispose()
    postgres.engine.dispose()


@contextmanager
def through_a_backup(source, postgres):
    """Into PostgreSQL, and from there by the commands in docs/operations.md into another database."""
    with postgres.database() as first, postgres.database() as second:
        restore_into_postgres(source, first)
        dump = subprocess.run([postgres.bin / "pg_dump", "--format=custom", first], capture_output=True, check=True)
        subprocess.run([postgres.bin / "pg_restore", "--no-owner", "--dbname", second], input=dump.stdout, check=True)
        yield second


def differences(old, new, where):
    """A later version may add fields, but may not drop or change one."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old.keys() - {"waiting"}:  # Why a job waits is about the present.
            yield from differences(old[name], new.get(name, "<absent>"), f"{where}.{name}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{where}[{index}]")
    elif old != new:
        yield f"{where}: {old!r:.100} became {new!r:.100}"


def check(kiln, expected):
    kiln.keys = expected["keys"]
    kiln.client, replies = kiln.client_as("admin"), expected["replies"]
    assert kiln.client_as("read").get("/v1/jobs").status_code == 401
    assert [d for path, old in replies.items() for d in differences(old, reading_of(kiln.client.get(path)), path)] == []

    jobs = replies["/v1/jobs?limit=100"]["data"]
    assert {job["status"] for job in jobs} == set(JobStatus)
    with kiln.service.db.write() as session:
        kiln.client.cookies.set(SESSION_COOKIE, open_session(session, authenticate(session, kiln.keys["admin"])))
    assert {kiln.client.get(f"/dashboard/jobs/{job['id']}", follow_redirects=False).status_code for job in jobs} == {
        200
    }

    [trigger] = replies["/v1/triggers"]["data"]
    signed = {"content": b"{}", "headers": hub_signature(b"{}", expected["trigger_secret"])}
    assert kiln.client.post(f"/v1/triggers/{trigger['id']}/fire", **signed).status_code == 202

    built = next(job for job in jobs if job["verdict"] == "verified")
    retry = kiln.client.post(f"/v1/jobs/{built['id']}/retry").json()
    assert retry["artifact"]["built_by"] == built["id"]
    with kiln.service.db.write() as session:
        session.execute(update(StageRun).where(StageRun.status == "running").values(lease_expires_at=utcnow()))
        for run_id in leases.expired_runs(session):
            leases.reap(session, kiln.settings, run_id)
    for worker in map(kiln.add_worker, ("quantize", "verify")):
        while lease := kiln.claim(worker):
            kiln.finish(worker, lease)
    unfinished = [retry, *(job for job in jobs if job["status"] in ("queued", "running"))]
    assert {kiln.job(job["id"])["status"] for job in unfinished} == {"succeeded"}
    assert all(kiln.client.get(f"/v1/jobs/{job['id']}/card").is_success for job in unfinished)


@pytest.fixture(params=sorted(FIXTURES.glob("*.tar.xz")) or [None], ids=lambda path: path and path.name[:-7])
def expected(request, tmp_path):
    assert request.param, "There is no fixture. Run `python -m tests.upgrade.write_fixture`."
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path / "home", filter="data")
    return json.loads((tmp_path / "home" / "expected.json").read_text())


def test_a_stored_service_opens_on_sqlite(tmp_path, expected):
    with open_kiln(tmp_path) as kiln:
        check(kiln, expected)


@pytest.mark.slow
def test_a_stored_service_opens_on_postgres(tmp_path, expected, postgres):
    with (
        through_a_backup(tmp_path / "home" / "quantkiln.db", postgres) as url,
        open_kiln(tmp_path, database_url=url) as kiln,
    ):
        check(kiln, expected)
