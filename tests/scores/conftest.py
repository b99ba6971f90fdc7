import os
from pathlib import Path

import pytest

from tests.support.bubblewrap import use_sandbox

SUITES = Path(__file__).parents[3] / "shared" / "data" / "evalplus"


@pytest.fixture
def sandbox(monkeypatch):
    use_sandbox(monkeypatch)


@pytest.fixture
def suites(sandbox, monkeypatch):
    for variable, name in (("HUMANEVAL_OVERRIDE_PATH", "HumanEvalPlus"), ("MBPP_OVERRIDE_PATH", "MbppPlus")):
        path = Path(os.environ.get(variable) or SUITES / f"{name}.jsonl.gz")
        if not path.exists():
            pytest.skip(f"{name} is neither in ../shared/data/evalplus nor named by {variable}.")
        monkeypatch.setenv(variable, str(path))
