import pytest

from tests.audit.checkpoints import Case


@pytest.fixture
def make_case(tmp_path):
    return lambda stored_as="gptq", kind="dense": Case(tmp_path, kind, stored_as)
