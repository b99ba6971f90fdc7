"""Running one step under a supervisor, and making sense of how it ended."""

import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from app.core.errors import Problem
from app.core.processes import module_command
from app.core.protocol import EVENTS_FILE, LOG_FILE, REQUEST_FILE, RESULT_FILE, StepEvent, StepRequest, StepResult
from app.core.redaction import redact
from workers.runtime import supervisor
from workers.runtime.reporter import Reporter
from workers.steps.catalog import Step

DISK_FULL = Problem(
    code="disk_full",
    message="The worker's disk is full.",
    hint="Free space under QUANTKILN_HOME and the Hub cache, then retry. The plan says how much is needed.",
)

_POLL_SECONDS = 0.1
_READ_BYTES = 2**20
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_OVERWRITTEN = re.compile(r"(?m)^[^\n]*\r")  # What a progress bar has drawn over.


@dataclass(frozen=True)
class Launch:
    step: Step
    request: StepRequest
    folder: Path
    environment: dict[str, str]
    locks: Sequence[int]  # The supervisor holds them too, so a GPU is free only once nothing runs on it.
    secrets: Sequence[str]


def run_child(launch: Launch, reporter: Reporter, check_wanted: Callable[[], None]) -> StepResult:
    """Returns, or passes on what `check_wanted` raises, only after every process of the step has ended."""
    folder = launch.folder
    (folder / "tmp").mkdir(parents=True)
    (folder / REQUEST_FILE).write_text(launch.request.model_dump_json(), encoding="utf-8")
    (folder / EVENTS_FILE).touch()
    with (
        (folder / LOG_FILE).open("ab") as output,
        (folder / LOG_FILE).open("rb") as log,
        (folder / EVENTS_FILE).open("rb") as events,
    ):
        relay = _Relay(log, events, reporter, launch.secrets)
        child = subprocess.Popen(
            module_command(supervisor.__name__, *module_command(launch.step.module, str(folder))),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=launch.environment | {"TMPDIR": str(folder / "tmp")},
            pass_fds=launch.locks,
            start_new_session=True,
        )
        try:
            while child.returncode is None:
                check_wanted()
                relay.pass_on()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_SECONDS)
        finally:
            child.communicate()  # Closes the pipe.
            supervisor.end_descendants()  # There are some only if the supervisor itself was killed.
            relay.finish()

    with suppress(OSError, ValidationError):
        return StepResult.model_validate_json(redact((folder / RESULT_FILE).read_text("utf-8"), launch.secrets))
    if child.returncode == supervisor.SIGNAL_BASE + signal.SIGTERM:
        time.sleep(0.5)  # systemd signals a whole service at once, and the worker's own signal may be a moment behind.
        check_wanted()
    return StepResult(error=_explain_death(launch, child.returncode, relay.last_line))


def _explain_death(launch: Launch, code: int, last_line: str) -> Problem:
    name, number = launch.step.name, -code if code < 0 else code - supervisor.SIGNAL_BASE
    if number == signal.SIGKILL:
        return Problem(
            code="out_of_memory",
            message=f"The {name} step was ended by SIGKILL, which is what the kernel sends when memory runs out.",
            hint="Lower calibration.samples or calibration.max_length, or use a worker with more memory.",
        )
    if shutil.disk_usage(launch.folder).free < _READ_BYTES:
        return DISK_FULL
    how = f"died of {signal.Signals(number).name}" if number in set(signal.Signals) else f"exited with status {code}"
    message = f"The {name} step {how} and left no result." + (f" Its last line: {last_line}" if last_line else "")
    return Problem(code="step_crashed", message=message, hint="The job's log has its output.")


class _Relay:
    """Follows a step's two files, a whole line at a time."""

    def __init__(self, log: BinaryIO, events: BinaryIO, reporter: Reporter, secrets: Sequence[str]) -> None:
        self._log, self._events, self._reporter, self._secrets = log, events, reporter, secrets
        self.last_line = ""

    def pass_on(self) -> None:
        for line in self._read_lines(self._events).split("\n"):
            with suppress(ValidationError):  # A step that writes nonsense there loses its progress, not its work.
                self._reporter.event(StepEvent.model_validate_json(line))
        self._write(self._read_lines(self._log))

    def finish(self) -> None:
        self.pass_on()
        if rest := redact(self._log.read(_READ_BYTES).decode(errors="replace"), self._secrets):
            self._write(rest + "\n")

    def _write(self, text: str) -> None:
        text = _OVERWRITTEN.sub("", _TERMINAL_CODES.sub("", text).replace("\r\n", "\n"))
        self.last_line = text.rstrip().rpartition("\n")[2][:300] or self.last_line
        self._reporter.write(text)

    def _read_lines(self, file: BinaryIO) -> str:
        start, end = file.tell(), file.seek(0, 2)
        flooded = end - start > _READ_BYTES
        file.seek(end - _READ_BYTES if flooded else start)
        data = file.read(_READ_BYTES)
        # Lines are never cut, so that no secret can be split and slip past.
        whole = data[: data.rfind(b"\n") + 1]
        file.seek(len(whole) - len(data), 1)
        if flooded:
            whole = b"[... lines dropped ...]\n" + whole.partition(b"\n")[2] if whole else b""
        return redact(whole.decode(errors="replace"), self._secrets)
