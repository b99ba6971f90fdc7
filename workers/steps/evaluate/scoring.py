"""Run every suite in every mode, and record the scores."""

import functools

from app.core.proof.benchmark import Subject
from app.core.proof.evaluation import SUITE_TITLES, EvaluationReport, Score, wilson_interval
from app.core.sandbox import require_sandbox
from app.core.spec.evaluate import Evaluate, Mode, Suite
from app.core.spec.proof import Verify
from workers.steps.context import StepContext
from workers.steps.evaluate.checking import check_answers
from workers.steps.evaluate.generation import Generator, Server
from workers.steps.evaluate.suites import harness_version, load_tasks, spread

_NOTABLE_TRUNCATED_SHARE = 0.1


def check_can_evaluate(evaluate: Evaluate) -> None:
    """Refuse for want of a sandbox, the harness or the tasks. Worth calling before vLLM boots."""
    require_sandbox()
    harness_version()
    for suite in evaluate.suites:
        load_tasks(suite)


def run_evaluation(context: StepContext, base_url: str, api_key: str, model_name: str, subject: Subject) -> None:
    """Add `subject`'s rows to the report `evaluation`."""
    evaluate = context.spec.evaluate
    if evaluate is None:
        return
    check_can_evaluate(evaluate)
    stall_seconds = (context.spec.verify or Verify()).stall_timeout_seconds
    generator = Generator(Server(base_url, api_key, model_name, stall_seconds))
    report = EvaluationReport.model_validate(
        context.reports.get("evaluation") or {"harness": harness_version(), "rows": []}
    )
    for suite in evaluate.suites:
        for mode in evaluate.modes:
            report.rows.append(_score(context, generator, evaluate, suite, mode, subject))
            context.report("evaluation", report)


def _score(
    context: StepContext, generator: Generator, evaluate: Evaluate, suite: Suite, mode: Mode, subject: Subject
) -> Score:
    label = f"{SUITE_TITLES[suite]} ({mode.name}, {subject})"
    tasks = spread(load_tasks(suite), evaluate.limit)
    max_tokens = evaluate.max_tokens_of(mode)
    answered = functools.partial(_progress, context, f"Answering {label}", len(tasks))
    answered(0)
    answers = generator.answers(tasks, mode, max_tokens, evaluate.seed, answered)
    verdicts = []
    for verdict in check_answers(tasks, [answer.text for answer in answers]):
        verdicts.append(verdict)
        _progress(context, f"Checking {label}", len(tasks), len(verdicts))

    passed = sum(verdict.plus for verdict in verdicts)
    truncated = sum(answer.truncated for answer in answers)
    if truncated > _NOTABLE_TRUNCATED_SHARE * len(tasks):
        context.warn(
            f"{label}: {truncated} of {len(tasks)} answers were cut off. A higher max_tokens may score better."
        )
    return Score(
        subject=subject,
        suite=suite,
        mode=mode.name,
        temperature=mode.temperature,
        chat_template_kwargs=mode.chat_template_kwargs,
        max_tokens=max_tokens,
        prompting="chat" if generator.chat else "completion",
        tasks=len(tasks),
        suite_tasks=len(load_tasks(suite)),
        passed=passed,
        pass_at_1=round(passed / len(tasks), 4),
        interval=wilson_interval(passed, len(tasks)),
        base_pass_at_1=round(sum(verdict.base for verdict in verdicts) / len(tasks), 4),
        truncated=truncated,
        failed_tasks=[task.id for task, verdict in zip(tasks, verdicts, strict=True) if not verdict.plus],
    )


def _progress(context: StepContext, message: str, total: int, done: int) -> None:
    if done % 10 == 0 or done == total:  # Each event becomes a row in the database.
        context.progress(message, done, total)
