"""Starting and stopping Quantkiln's own processes."""

import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path

WORKER_MODULE = "workers.runtime"


def interrupt_on_sigterm() -> None:
    """So that a stop from outside unwinds as Ctrl-C does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def module_command(module: str, *arguments: str) -> list[str]:
    # -P keeps the working folder off the import path.
    return [sys.executable, "-P", "-m", module, *arguments]


def with_import_path(environment: Mapping[str, str]) -> dict[str, str]:
    """Let a child import what this process does, from any folder and in a checkout that is not installed."""
    paths = [str(Path(entry).absolute()) for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]
    root = Path(__file__).resolve().parents[2]
    if (root / "pyproject.toml").exists() and str(root) not in paths:
        paths.insert(0, str(root))
    return {**environment, "PYTHONPATH": os.pathsep.join(paths)} if paths else dict(environment)
