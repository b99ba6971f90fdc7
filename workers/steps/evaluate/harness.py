"""Runs inside the sandbox, and imports nothing of Quantkiln: takes the code out of one answer and tests it.

It reads a pickle of (data set, problem, answer) and prints READY once only the answer can be at fault, then the name of
each test set that passed. evalplus's own entry point forks, which the sandbox forbids, so this calls what it would.
"""

import contextlib
import functools
import pickle
import re
import signal
import sys
import types
from typing import Any

READY = "ready"
TEST_SETS = ("base", "plus")

_SET_SECONDS = 60  # evalplus's limit on a whole test set.
_SANITIZED_LINES = 200  # evalplus parses every range of lines, which takes minutes on a long answer.


def main() -> None:
    # evalplus 0.3.1 imports these for work that is not done here. One takes seconds, and the other needs /proc.
    sys.modules["datasets"] = types.SimpleNamespace(load_dataset=None)  # type: ignore[assignment]
    sys.modules["psutil"] = types.ModuleType("psutil")
    import evalplus.eval
    import evalplus.sanitize
    from evalplus.eval._special_oracle import MBPP_OUTPUT_NOT_NONE_TASKS
    from evalplus.gen.util import trusted_exec

    # The sandbox already limits memory and has no folder to write to, and the guard fails when it is set up twice.
    evalplus.eval.reliability_guard = functools.cache(evalplus.eval.reliability_guard)
    evalplus.eval.query_maximum_memory_bytes = lambda: None
    evalplus.eval.create_tempdir = contextlib.nullcontext
    # Its sanitizer drops a function with no `return`, and so the generator in Mbpp/630's own solution.
    returns = evalplus.sanitize.has_return_statement
    evalplus.sanitize.has_return_statement = lambda function: returns(function) or b"yield" in function.text

    dataset, problem, answer = pickle.load(sys.stdin.buffer)
    entry_point = problem["entry_point"]
    references = [
        trusted_exec(
            problem["prompt"] + problem["canonical_solution"],
            problem[f"{name}_input"],
            entry_point,
            record_time=True,
            output_not_none=dataset == "mbpp" and entry_point in MBPP_OUTPUT_NOT_NONE_TASKS,
        )
        for name in TEST_SETS
    ]
    print(READY)
    code = evalplus.sanitize.sanitize(_around_definition(answer, entry_point), entry_point)
    for name, (expected, seconds) in zip(TEST_SETS, references, strict=True):
        if not _passes(dataset, problem, code, problem[f"{name}_input"], expected, seconds):
            return
        print(name)


def _passes(
    dataset: str, problem: dict[str, Any], code: str, inputs: list[Any], expected: list[Any], seconds: list[float]
) -> bool:
    from evalplus.config import DEFAULT_GT_TIME_LIMIT_FACTOR, DEFAULT_MIN_TIME_LIMIT
    from evalplus.eval import _SUCCESS, unsafe_execute

    limits = [max(DEFAULT_MIN_TIME_LIMIT, DEFAULT_GT_TIME_LIMIT_FACTOR * reference) for reference in seconds]
    # Code can catch evalplus's timeout and go on. This signal has no handler, so it ends the process.
    signal.setitimer(signal.ITIMER_PROF, min(_SET_SECONDS, sum(limits)) + 2)
    status, progress = types.SimpleNamespace(value=None), types.SimpleNamespace(value=0)
    # It stops at the first failure, so the status is the verdict. evalplus 0.3.1 also compares `progress` with the
    # number of inputs, but forgets to count them for HumanEval/32, which then fails whatever the answer.
    unsafe_execute(
        dataset, problem["entry_point"], code, inputs, expected, limits, problem["atol"], True, status, {}, progress
    )
    return bool(status.value == _SUCCESS)


def _around_definition(answer: str, entry_point: str) -> str:
    lines = answer.split("\n")
    if len(lines) <= _SANITIZED_LINES:
        return answer
    definition = re.compile(rf"def {re.escape(entry_point)}\b")
    first = next((number for number, line in enumerate(lines) if definition.match(line)), 0)
    start = max(0, min(first - _SANITIZED_LINES // 2, len(lines) - _SANITIZED_LINES))
    return "\n".join(lines[start : start + _SANITIZED_LINES])


if __name__ == "__main__":
    main()
