"""A `vllm` command as a process group that can be ended as a whole."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from app.core.errors import QuantkilnError
from app.core.redaction import is_secret_name, redact

_GRACE_SECONDS = 10
_KILL_SECONDS = 60  # A killed process can take a while to hand a large GPU back.
_KEPT_LINES = 20_000


class VllmProcess:
    """Its output goes on to the step's log, and the latest lines are kept to be read."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str], folder: Path) -> None:
        try:
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                env=_environment(command[0]) | dict(variables),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            hint = "Point QUANTKILN_VLLM at the `vllm` program in vLLM's environment."
            raise QuantkilnError("vllm_not_found", f"{command[0]} cannot be run: {error.strerror}.", hint) from None
        self._secrets = [value for name, value in variables.items() if is_secret_name(name)]
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    @property
    def lines(self) -> list[str]:
        return list(self._lines.copy())

    def wait(self, seconds: float) -> int | None:
        """The exit status, or None if it still runs after `seconds`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode

    def stop(self) -> None:
        """Return once the engine and its workers are gone too: they hold the GPU, and can outlive their parent."""
        for signal_number, seconds in ((signal.SIGTERM, _GRACE_SECONDS), (signal.SIGKILL, _KILL_SECONDS)):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal_number)
            deadline = time.monotonic() + seconds
            while self._group_lives() and time.monotonic() < deadline:
                time.sleep(0.1)
        self._reader.join(_GRACE_SECONDS)

    def _group_lives(self) -> bool:
        if self._process.poll() is None:
            return True
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(process.pid) == self._process.pid and (
                    process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
                ):
                    return True
        return False

    def _relay(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for line in (redact(line, self._secrets) for line in output):
                if '"GET /metrics ' not in line:
                    self._lines.append(line.rstrip())
                    # A full disk must not stop the reading, or vLLM would block on its pipe.
                    with contextlib.suppress(OSError, UnicodeError):
                        sys.stdout.write(line)
                        sys.stdout.flush()


def _environment(program: str) -> dict[str, str]:
    # The worker's own packages must not shadow those of vLLM's environment.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if os.sep in program:
        # vLLM compiles kernels with the `ninja` of its own environment.
        environment["PATH"] = os.pathsep.join([environment.get("PATH", os.defpath), str(Path(program).parent)])
    return environment | {"PYTHONUNBUFFERED": "1", "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
