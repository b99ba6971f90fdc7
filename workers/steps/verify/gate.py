"""The quality gate."""

from collections.abc import Mapping

from app.core.proof.behaviour import Question, Topic, openings, questions, topics_for
from app.core.proof.gate_failure import gate_failure
from app.core.proof.probes import judge
from app.core.proof.quality import check_limits, compare
from app.core.proof.verification import Runtime, Verification
from app.core.serving.builder import parsers_for
from app.core.spec.proof import Verify
from workers.steps.context import StepContext
from workers.steps.verify.evidence import Baseline
from workers.steps.verify.subject import Subject, observe

_TIMED_TOKENS = {"vllm": 64, "transformers": 16}


def run_gate(
    context: StepContext,
    verify: Verify,
    baseline: Baseline,
    subject: Subject,
    runtime: Runtime,
    max_model_len: int,
    without_parsers: str | None,
) -> None:
    """Record the `verification` report, and raise unless it passed. `without_parsers` says why there are none."""
    # A completion request must leave room for one new token.
    tokens = baseline.tokens[:, : max_model_len - 1]
    context.progress("Scoring held-out text", 0, len(tokens))
    scores = subject.score(tokens, lambda done: context.progress("Scoring held-out text", done, len(tokens)))
    quality = compare(baseline.scores, scores, tokens)

    context.progress("Probing")
    parsers = parsers_for(context.spec.serve, context.plan)
    topics = topics_for(context.plan.output.has_vision, bool(parsers.tool_call), bool(parsers.reasoning))
    asked = questions(context.plan, topics)
    skipped = _reasons_to_skip(asked, baseline, max_model_len, without_parsers)
    behaviour = observe(subject, baseline.tokens, {topic: asked[topic] for topic in asked if topic not in skipped})

    chat = behaviour.replies.get("chat")
    report = Verification(
        **dict(runtime),
        **dict(quality),
        passed=False,
        limits=check_limits(quality, verify),
        probes=judge(baseline.behaviour, behaviour, scores.finite, skipped),
        sample=(chat.text or chat.reasoning or None) if chat else None,
    )
    failure = gate_failure(report)
    if failure is None:
        prompt = openings(baseline.tokens)[0]
        count = min(_TIMED_TOKENS[runtime.engine], max_model_len - len(prompt))
        report.tokens_per_second = round(count / subject.seconds_to_generate(prompt, count), 1)
        report.passed = True
    context.report("verification", report)
    if failure:
        raise failure


def _reasons_to_skip(
    asked: Mapping[Topic, Question], baseline: Baseline, max_model_len: int, without_parsers: str | None
) -> dict[Topic, str]:
    reasons: dict[Topic, str] = {}
    for topic, question in asked.items():
        reference = baseline.behaviour.replies.get(topic)
        needed = len(reference.prompt_tokens if reference else ()) + question.max_tokens
        if not baseline.behaviour.has_chat_template:
            reasons[topic] = "The original has no chat template."
        elif without_parsers and topic in ("tools", "reasoning"):
            reasons[topic] = without_parsers
        elif needed > max_model_len:
            reasons[topic] = f"The request needs {needed:,} tokens, and the served context is {max_model_len:,}."
    return reasons
