"""Check the coding harness: every canonical solution of HumanEval+ and MBPP+ must pass in the sandbox.

python -m benchmarks.canonical_solutions
"""

import sys
import time

from app.core.proof.evaluation import SUITE_TITLES
from workers.steps.evaluate.checking import check_answers
from workers.steps.evaluate.suites import load_tasks


def main() -> int:
    failures = 0
    for suite, title in SUITE_TITLES.items():
        tasks = load_tasks(suite)
        answers = [f"```python\n{task.prompt}{task.problem['canonical_solution']}\n```" for task in tasks]
        started = time.monotonic()
        verdicts = check_answers(tasks, answers)
        failed = [task.id for task, verdict in zip(tasks, verdicts, strict=True) if not verdict.plus]
        print(f"{title}: {len(tasks) - len(failed)} of {len(tasks)} in {time.monotonic() - started:.0f} s", *failed)
        failures += len(failed)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
