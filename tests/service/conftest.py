import json
import tempfile
from pathlib import Path

import pytest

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
