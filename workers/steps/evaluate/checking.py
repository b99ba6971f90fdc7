"""Check answers, each in a sandbox of its own."""

import os
import pickle
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

from app.core.errors import QuantkilnError
from app.core.sandbox import MEMORY_BYTES, run_sandboxed
from workers.steps.evaluate import harness
from workers.steps.evaluate.suites import Task

# This is longer than the harness's own limits on both test sets. It ends code that waits instead of computing.
CHECK_SECONDS = 240


@dataclass(frozen=True)
class Marks:
    base: bool
    plus: bool  # Implies `base`.


def check_answers(tasks: Sequence[Task], answers: Sequence[str]) -> Iterator[Marks]:
    """In order, on every core for which there is memory enough that all may reach the limit."""
    workers = max(1, min(len(os.sched_getaffinity(0)), psutil.virtual_memory().available // MEMORY_BYTES))
    with ThreadPoolExecutor(workers) as pool:
        yield from pool.map(check_answer, tasks, answers)


def check_answer(task: Task, answer: str) -> Marks:
    request = pickle.dumps((task.suite.removesuffix("_plus"), task.problem, answer))
    result = run_sandboxed(Path(harness.__file__).read_text(encoding="utf-8"), request, seconds=CHECK_SECONDS)
    lines = result.stdout.splitlines()
    if harness.READY not in lines:
        reason = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        message = f"The harness failed on {task.id} before it ran any generated code: {reason}."
        hint = "Check that the verify worker has evalplus 0.3.1 and 4 GiB of free memory, then retry."
        raise QuantkilnError("harness_failed", message, hint)
    base, plus = (name in lines for name in harness.TEST_SETS)
    return Marks(base, base and plus)
