"""A step's side of the protocol."""

import errno
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from pydantic import BaseModel

from app.core.errors import Problem, QuantkilnError
from app.core.protocol import EVENTS_FILE, REQUEST_FILE, RESULT_FILE, StepEvent, StepRequest, StepResult
from app.core.reports import Reports, StoredReports


class StepContext:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.request = StepRequest.model_validate_json((folder / REQUEST_FILE).read_bytes())
        self.spec = self.request.spec
        self.plan = self.request.plan
        self.workspace = self.request.workspace
        self.reports: StoredReports = {}
        self._lock = threading.Lock()
        self._counting_since: tuple[int, int, float] | None = None

    def progress(self, message: str, done: int | None = None, total: int | None = None) -> None:
        """Say what is happening. With a count, the time left follows from the pace since the count began."""
        seconds_left = None
        if done is not None and total is not None:
            now = time.monotonic()
            since = self._counting_since
            if since is None or since[0] != total or done <= since[1]:
                self._counting_since = (total, done, now)
            else:
                seconds_left = round((now - since[2]) / (done - since[1]) * (total - done), 1)
        self._emit(StepEvent(type="progress", message=message, done=done, total=total, seconds_left=seconds_left))

    def warn(self, message: str) -> None:
        self._emit(StepEvent(type="warning", message=message))

    @property
    def earlier_reports(self) -> Reports:
        return Reports.model_validate(self.request.reports)

    def report(self, name: str, report: BaseModel) -> None:
        self.reports |= Reports.model_validate({name: report}, extra="forbid").model_dump(mode="json")

    def _emit(self, event: StepEvent) -> None:
        with self._lock, (self.folder / EVENTS_FILE).open("a", encoding="utf-8") as events:
            events.write(event.model_dump_json(exclude_none=True) + "\n")


def run_step(step: Callable[[StepContext], None]) -> NoReturn:
    """Run `step` as this process's whole job, and write its result."""
    context = StepContext(Path(sys.argv[1]))
    error = None
    try:
        step(context)
    except Exception as exception:
        traceback.print_exc()
        error = describe_failure(exception)
    partial = context.folder / f"{RESULT_FILE}.partial"
    partial.write_text(StepResult(reports=context.reports, error=error).model_dump_json(), encoding="utf-8")
    partial.replace(context.folder / RESULT_FILE)
    sys.stdout.flush()
    sys.stderr.flush()
    # The quantizers leave threads behind that would hold up, or crash, a normal exit.
    os._exit(1 if error else 0)


def describe_failure(exception: BaseException) -> Problem:
    cause: BaseException | None = exception
    while cause is not None:
        if isinstance(cause, QuantkilnError):
            return cause.problem
        if (
            isinstance(cause, MemoryError)
            or type(cause).__name__ == "OutOfMemoryError"
            or "can't allocate memory" in str(cause)
        ):
            hint = "Lower calibration.samples or calibration.max_length, or use a worker with more memory."
            return Problem(code="out_of_memory", message=f"Out of memory: {_first_line(cause)}", hint=hint)
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in str(cause):
            hint = "Free space under QUANTKILN_HOME and the Hub cache, then retry. The plan says how much is needed."
            return Problem(code="disk_full", message="The worker's disk is full.", hint=hint)
        cause = cause.__cause__ or cause.__context__
    if isinstance(exception, ModuleNotFoundError):
        hint = "Install Quantkiln on the worker with its `quantize` and `verify` extras."
        return Problem(code="missing_dependency", message=f"The worker lacks `{exception.name}`.", hint=hint)
    message = f"{type(exception).__name__}: {_first_line(exception)}"
    return Problem(code="step_crashed", message=message, hint="The job's log has the traceback.")


def _first_line(exception: BaseException) -> str:
    return str(exception).strip().partition("\n")[0][:500]
