"""A working bubblewrap: the machine's own, or conda-forge's, installed once."""

import asyncio
import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

from app.core.errors import QuantkilnError
from app.core.sandbox import BWRAP_VARIABLE, require_sandbox

PREFIX = Path(__file__).parents[2] / ".tools" / "bubblewrap"


def bwrap_path():
    if found := shutil.which(os.environ.get(BWRAP_VARIABLE) or "bwrap"):
        return found
    PREFIX.parent.mkdir(exist_ok=True)
    with FileLock(PREFIX.with_suffix(".lock")):
        if not (PREFIX / "bin" / "bwrap").exists():
            asyncio.run(_install())
    return str(PREFIX / "bin" / "bwrap")


def use_sandbox(monkeypatch):
    """Point this process and its children at bubblewrap. Where none works, CI fails and others skip."""
    try:
        monkeypatch.setenv(BWRAP_VARIABLE, bwrap_path())
        require_sandbox()
    except Exception as error:
        reason = str(error) if isinstance(error, QuantkilnError) else f"bubblewrap cannot be installed: {error}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


async def _install():
    import rattler

    records = await rattler.solve(["conda-forge"], ["bubblewrap"], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, PREFIX, show_progress=False)
