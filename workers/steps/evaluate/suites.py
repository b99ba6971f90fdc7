"""The suites' tasks, as the evalplus package provides them."""

import functools
import importlib.metadata
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from app.core.errors import QuantkilnError
from app.core.proof.evaluation import SUITE_TITLES
from app.core.spec.evaluate import Suite

_OVERRIDE_VARIABLES = {"humaneval_plus": "HUMANEVAL_OVERRIDE_PATH", "mbpp_plus": "MBPP_OVERRIDE_PATH"}
_OFFICIAL_TASKS = {"humaneval_plus": 164, "mbpp_plus": 378}
_DOWNLOAD_STALL_SECONDS = 60


@dataclass(frozen=True)
class Task:
    suite: Suite
    problem: dict[str, Any]  # evalplus's record: prompt, entry point, canonical solution and test inputs.

    @property
    def id(self) -> str:
        return str(self.problem["task_id"])

    @property
    def prompt(self) -> str:
        return str(self.problem["prompt"])


def harness_version() -> str:
    try:
        return f"evalplus {importlib.metadata.version('evalplus')}"
    except importlib.metadata.PackageNotFoundError:
        hint = "Install Quantkiln on the verify worker with its `evaluate` extra."
        raise QuantkilnError("missing_dependency", "The worker lacks `evalplus`.", hint, "evaluate") from None


@functools.cache
def load_tasks(suite: Suite) -> Sequence[Task]:
    from evalplus.data import get_human_eval_plus, get_mbpp_plus

    hint = f"On a worker with no network, set {_OVERRIDE_VARIABLES[suite]} to EvalPlus's release file of the suite."
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_STALL_SECONDS)  # evalplus 0.3.1 downloads with no timeout.
    try:
        problems = get_human_eval_plus() if suite == "humaneval_plus" else get_mbpp_plus()
    except (OSError, EOFError, ValueError, KeyError, AssertionError) as error:
        message = f"{SUITE_TITLES[suite]} cannot be loaded: {error}."
        raise QuantkilnError("suite_unavailable", message, hint, "evaluate.suites") from error
    finally:
        socket.setdefaulttimeout(previous_timeout)
    if len(problems) != _OFFICIAL_TASKS[suite]:
        message = f"The worker's {SUITE_TITLES[suite]} has {len(problems)} tasks, not {_OFFICIAL_TASKS[suite]}."
        raise QuantkilnError("suite_unavailable", message, hint, "evaluate.suites")
    return [Task(suite, problem) for problem in problems.values()]


def spread(tasks: Sequence[Task], limit: int | None) -> Sequence[Task]:
    """The first tasks of a suite are its easiest, so a part is taken from all over it."""
    count = min(limit or len(tasks), len(tasks))
    return [tasks[index * len(tasks) // count] for index in range(count)]
