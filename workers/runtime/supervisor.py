"""Stands between a worker and a step, so that nothing that the step starts can outlive either of them.

As a subreaper it inherits every orphan below it, even one that left its session. Its standard input is a pipe from the
worker: when that closes, by choice or because the worker died, it ends them all.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

SIGNAL_BASE = 128
GRACE_SECONDS = 2

_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_TMPDIR = 48  # vLLM and multiprocessing put Unix sockets in it, whose paths are limited to 107 bytes.


def adopt_orphans() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_descendants() -> None:
    """Returns only when there are none left."""
    deadline = time.monotonic() + GRACE_SECONDS
    asked: set[int] = set()
    while _has_children():
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if time.monotonic() > deadline:
                    process.kill()
                elif process.pid not in asked:
                    asked.add(process.pid)
                    process.terminate()
        time.sleep(0.02)


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


@contextmanager
def _short_path(folder: str) -> Iterator[str]:
    if len(os.fsencode(folder)) <= _LONGEST_TMPDIR or not os.access("/tmp", os.W_OK):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="qk-", dir="/tmp") as holder:
        Path(holder, "t").symlink_to(folder)
        yield f"{holder}/t"


def _prefer_for_oom_kill() -> None:
    """When memory runs out, the kernel should end the step and not the worker, which can then say what happened."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("500")


def supervise(command: list[str]) -> int:
    adopt_orphans()
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # Only the pipe ends the watch.
    with _short_path(os.environ["TMPDIR"]) as tmpdir:
        step = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            env=os.environ | {"TMPDIR": tmpdir},
            start_new_session=True,
            preexec_fn=_prefer_for_oom_kill,
        )
        while step.poll() is None and sys.stdin not in select.select([sys.stdin, signals], [], [])[0]:
            os.read(signals, 4096)
        code = -signal.SIGTERM if step.returncode is None else step.returncode
        end_descendants()
    return code if code >= 0 else SIGNAL_BASE - code


if __name__ == "__main__":
    os._exit(supervise(sys.argv[1:]))
