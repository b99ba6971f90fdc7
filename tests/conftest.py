"""Fixtures for the service. They import on first use, so that other tests start without FastAPI and SQLAlchemy."""

from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("tests.support.kiln", "tests.support.deployment", "tests.support.servers")


@pytest.fixture(scope="session", autouse=True)
def _no_real_service():
    """A developer's own database, server or token must not reach the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("DATABASE_URL", "BROKER_URL", "STORAGE_URL", "URL", "API_KEY", "PUBLISH_TOKEN"):
            patch.delenv(f"QUANTKILN_{name}", raising=False)
        yield


@pytest.fixture
def kiln(tmp_path):
    """The application on SQLite, in this process: `client`, `keys`, `service`, `submit()`, `finished_job()`, ..."""
    from tests.support.kiln import open_kiln

    with open_kiln(tmp_path) as kiln:
        yield kiln


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def database_url(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path / 'test.db'}"
    else:
        with request.getfixturevalue("postgres").database() as url:
            yield url


@pytest.fixture
def any_kiln(tmp_path, database_url):
    """`kiln`, once on each database."""
    from tests.support.kiln import open_kiln

    with open_kiln(tmp_path, database_url=database_url) as kiln:
        yield kiln


@pytest.fixture(scope="module")
def start_up(tmp_path_factory):
    """`start_up(QUANTKILN_VLLM=...)` runs `quantkiln up` until the module ends, and returns its `Deployment`."""
    from tests.support.deployment import Deployment

    with ExitStack() as stack:

        def start(**variables):
            deployment = stack.enter_context(Deployment(tmp_path_factory.mktemp("up"), **variables))
            deployment.up()
            return deployment

        yield start


@pytest.fixture(scope="session")
def postgres():
    from tests.support.servers import Postgres

    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def redis():
    from tests.support.servers import Redis

    with Redis() as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    from tests.support.servers import S3

    with S3() as server:
        yield server
