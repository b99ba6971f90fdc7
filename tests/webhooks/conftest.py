import pytest

from tests.support.offline import dns, hub  # noqa: F401
from tests.support.receiver import LOOPBACK, running_receiver


@pytest.fixture
def receiver():
    with running_receiver() as receiver:
        yield receiver


@pytest.fixture
def kiln(tmp_path):
    from tests.support.kiln import open_kiln

    with open_kiln(tmp_path, webhook_allowed_networks=LOOPBACK) as kiln:
        yield kiln


@pytest.fixture
def any_kiln(tmp_path, database_url):
    from tests.support.kiln import open_kiln

    with open_kiln(tmp_path, database_url=database_url, webhook_allowed_networks=LOOPBACK) as kiln:
        yield kiln
