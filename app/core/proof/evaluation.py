"""The `evaluation` report."""

import math
from typing import Literal

from app.core.fields import Record
from app.core.proof.benchmark import Subject
from app.core.spec.evaluate import Suite

SUITE_TITLES: dict[Suite, str] = {"humaneval_plus": "HumanEval+", "mbpp_plus": "MBPP+"}

_Z_95 = 1.959964


class Score(Record):
    subject: Subject
    suite: Suite
    mode: str
    temperature: float
    chat_template_kwargs: dict[str, bool | int | str]
    max_tokens: int
    prompting: Literal["chat", "completion"] = "chat"
    """`completion` for a model with no chat template."""
    tasks: int
    suite_tasks: int
    """More than `tasks` when only a part of the suite ran."""
    passed: int
    """Tasks whose answer passed the original tests and EvalPlus's."""
    pass_at_1: float
    interval: tuple[float, float]
    """95%, Wilson's."""
    base_pass_at_1: float
    """pass@1 on the original HumanEval or MBPP tests alone."""
    truncated: int = 0
    """Answers cut off by `max_tokens` or the context."""
    failed_tasks: list[str]


class EvaluationReport(Record):
    harness: str
    rows: list[Score]

    def original_of(self, score: Score) -> Score | None:
        wanted = ("original", score.suite, score.mode)
        return next((row for row in self.rows if (row.subject, row.suite, row.mode) == wanted), None)


def wilson_interval(passed: int, tasks: int) -> tuple[float, float]:
    centre = (passed + _Z_95**2 / 2) / (tasks + _Z_95**2)
    radius = _Z_95 * math.sqrt(passed * (tasks - passed) / tasks + _Z_95**2 / 4) / (tasks + _Z_95**2)
    return round(max(0.0, centre - radius), 4), round(min(1.0, centre + radius), 4)
