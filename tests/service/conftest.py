import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from app.db.schema import migrate
from tests.support.deployment import Deployment
from tests.support.servers import wait_for


class Gate:
    """Holds a stand-in step at a known point, until the test lets it go."""

    def __init__(self, parent):
        self.folder = Path(tempfile.mkdtemp(dir=parent))

    def orders(self, **more):
        return {"trace": str(self.folder), "hold": str(self.folder / "open"), **more}

    def arrivals(self):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("*.json"))]

    def wait(self, count=1):
        """The trace of the step that arrives as number `count`."""
        return wait_for(lambda: self.arrivals()[count - 1 :], "a step to arrive")[0]

    def open(self):
        (self.folder / "open").touch()


@pytest.fixture
def new_gate(tmp_path):
    gates = []
    yield lambda: gates.append(Gate(tmp_path)) or gates[-1]
    for gate in gates:  # Or one failed test would block a shared worker for the rest.
        gate.open()


@pytest.fixture
def gate(new_gate):
    return new_gate()


@pytest.fixture(scope="module")
def production(tmp_path_factory, postgres, redis, s3):
    """`production(**variables)` gives a migrated deployment on PostgreSQL, Redis and S3, with its API started.

    Each of its workers has a home of its own, so no two processes share a file.
    """

    class Production(Deployment):
        def start_worker(self, pool, **options):
            home = self.folder / f"machine-{options.pop('machine', pool)}"
            return super().start_worker(pool, QUANTKILN_HOME=home, **options)

    with ExitStack() as stack:

        def start(**variables):
            parts = {
                "QUANTKILN_DATABASE_URL": stack.enter_context(postgres.database()),
                "QUANTKILN_BROKER_URL": redis.url,
                "QUANTKILN_STORAGE_URL": s3.new_url(),
            }
            folder = tmp_path_factory.mktemp("production")
            site = stack.enter_context(Production(folder, **s3.environment | parts | variables))
            with site.database() as database:
                migrate(database)
            site.api = site.start_api()
            return site

        yield start
