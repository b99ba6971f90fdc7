import os
import socket
import sys
from pathlib import Path

import psutil
import pytest

from app.core.errors import QuantkilnError
from app.core.sandbox import BWRAP_VARIABLE, require_sandbox, run_sandboxed, sandbox_available

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("sandbox")]


def last_error(source, **limits):
    result = run_sandboxed(source, seconds=120, **limits)
    assert result.returncode == 1, result
    return result.stderr.strip().splitlines()[-1]


def test_code_runs_with_the_installed_packages():
    result = run_sandboxed("import sys, numpy; print(numpy.arange(int(sys.stdin.read())).sum())", b"5", seconds=120)
    assert (result.returncode, result.stdout) == (0, "10\n")
    assert sandbox_available()


def test_packages_on_the_import_path_are_seen_and_other_folders_on_it_are_not(tmp_path, monkeypatch):
    (tmp_path / "site" / "extra-1.dist-info").mkdir(parents=True)
    (tmp_path / "site" / "extra.py").write_text("print('found')")
    (tmp_path / "checkout").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path / "checkout"), str(tmp_path / "site"), *sys.path])
    result = run_sandboxed(f"import os, extra; print(os.listdir({str(tmp_path)!r}))", seconds=120)
    assert result.stdout == "found\n['site']\n"


def test_no_network():
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert "PermissionError" in last_error(f"import socket; socket.socket().connect({server.getsockname()})")


def test_no_secrets(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("secret")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert "secret" not in run_sandboxed("import os; print(os.environ)", seconds=120).stdout
    for path in (tmp_path / "token", Path(__file__), f"/proc/{os.getpid()}/environ"):
        assert "FileNotFoundError" in last_error(f"open({str(path)!r})")


def test_nothing_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "extra-1.dist-info").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    for path in ("/new", tmp_path / "new"):
        assert "Read-only" in last_error(f"open({str(path)!r}, 'w')")


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("import os; os.fork()", "PermissionError"),
        ("import subprocess, sys; subprocess.run([sys.executable, '-V'])", "PermissionError"),
        ("import threading; threading.Thread().start()", "can't start new thread"),
        ("bytearray(2**29)", "MemoryError"),
        ("import os; os.memfd_create('uncounted')", "PermissionError"),
        ("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "not allowed"),
    ],
)
def test_processes_and_memory_are_limited_whoever_runs_it(source, error):
    assert error in last_error(source, memory=2**28)


def test_output_is_limited():
    result = run_sandboxed("for _ in range(4096): print('x' * 4096)", seconds=120)
    assert (result.returncode, len(result.stdout)) == (1, 2**20)


def test_time_is_limited_and_nothing_stays_behind(tmp_path):
    result = run_sandboxed(f"import time; time.sleep(600)  # {tmp_path.name}{os.getpid()}", seconds=1)
    assert result.returncode is None
    mark = f"{tmp_path.name}{os.getpid()}"
    left = [process for process in psutil.process_iter(["cmdline"]) if mark in str(process.info["cmdline"])]
    assert psutil.wait_procs(left, timeout=30)[1] == []


@pytest.mark.parametrize("script", [None, "echo 'bwrap: No permissions to create a new namespace' >&2; exit 1"])
def test_a_missing_or_powerless_bubblewrap_is_no_sandbox(tmp_path, monkeypatch, script):
    if script:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv(BWRAP_VARIABLE, str(tmp_path / "bwrap"))
    assert not sandbox_available()
    with pytest.raises(QuantkilnError, match="No permissions" if script else "was not found"):
        require_sandbox()
