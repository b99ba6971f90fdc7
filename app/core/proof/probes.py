"""Judge a checkpoint's replies by the original's. Nothing is asked of it that the original cannot do."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping

from app.core.proof.behaviour import COLOURS, TOOL_ARGUMENT, TOOL_NAME, Behaviour, Reply, Topic
from app.core.proof.verification import Probe, ProbeName, ProbeStatus

Judgement = tuple[ProbeStatus, str]

_FAVOURITE_PROBABILITY = 0.05
_LOOP_TOKENS = 16
_LONGEST_PERIOD = 4
_THINKING_MARK = re.compile(r"[<\[][|/\w]*think[|\w]*[>\]]", re.IGNORECASE)
_TOOL_CALL = re.compile(rf"(?:[\"=]{TOOL_NAME}[\">]|{TOOL_NAME}\().*{TOOL_ARGUMENT}", re.DOTALL)
_NO_REPLY = Reply(error="it was not asked")


def judge(original: Behaviour, quantized: Behaviour, finite: bool, skipped: Mapping[Topic, str]) -> list[Probe]:
    """One probe for each topic that the checkpoint was asked about, or that was `skipped` with a reason."""
    verdicts = _verdicts(original, quantized, finite, skipped)
    return [Probe(name=name, status=status, detail=detail) for name, (status, detail) in verdicts]


def _verdicts(
    original: Behaviour, quantized: Behaviour, finite: bool, skipped: Mapping[Topic, str]
) -> Iterator[tuple[ProbeName, Judgement]]:
    if finite:
        yield "finite", ("passed", "Every log-probability is finite.")
    else:
        yield "finite", ("failed", "Some log-probabilities are NaN or infinite.")
    yield "generation", _continuations(original, quantized, _is_empty, "are empty")
    yield "repetition", _continuations(original, quantized, _loops, "loop")

    judges: tuple[tuple[ProbeName, tuple[Topic, ...], Callable[[Behaviour, Behaviour], Judgement]], ...] = (
        ("chat_template", ("chat",), _chat),
        ("image", COLOURS, _image),
        ("tool_calls", ("tools",), _tools),
        ("reasoning", ("reasoning",), _reasoning),
    )
    for name, topics, verdict in judges:
        replies = [quantized.replies[topic] for topic in topics if topic in quantized.replies]
        if reasons := [skipped[topic] for topic in topics if topic in skipped]:
            yield name, ("skipped", reasons[0])
        elif errors := [reply.error for reply in replies if reply.error]:
            references = [original.replies.get(topic, _NO_REPLY) for topic in topics]
            # A template may itself refuse a request, such as one with tools.
            refused_too = all(
                reply.error and not reply.prompt_tokens and reply is not _NO_REPLY for reply in references
            )
            yield name, ("inconclusive" if refused_too else "failed", f"The request failed: {errors[0]}")
        elif replies:
            yield name, verdict(original, quantized)


def _is_empty(reply: Reply) -> bool:
    return not (reply.text + reply.reasoning).strip()


def _loops(reply: Reply) -> bool:
    tail = reply.tokens[-_LOOP_TOKENS:]
    return len(tail) == _LOOP_TOKENS and any(tail[step:] == tail[:-step] for step in range(1, _LONGEST_PERIOD + 1))


def _is_a_toss_up(theirs: Reply, ours: Reply) -> bool:
    """The original has no real favourite, and might as well have begun as the checkpoint did."""
    plausible = bool(ours.tokens) and ours.tokens[0] in theirs.first_logprobs
    return plausible and max(theirs.first_logprobs.values()) < math.log(_FAVOURITE_PROBABILITY)


def _continuations(
    original: Behaviour, quantized: Behaviour, has_fault: Callable[[Reply], bool], verb: str
) -> Judgement:
    """Greedy decoding is chaotic, so a bad continuation or two prove nothing. A broken model spoils them all."""
    if errors := [reply.error for reply in quantized.continuations if reply.error]:
        return "failed", f"The request failed: {errors[0]}"
    total = len(quantized.continuations)
    ours, theirs = (sum(map(has_fault, side.continuations)) for side in (quantized, original))
    known = not any(reply.error for reply in original.continuations)
    detail = f"{ours} of {total} greedy continuations {verb}"
    detail += f", and {theirs} of the original's." if known else "; the original's are not known."
    if ours <= total / 2:
        return "passed", detail
    by_chance = sum(map(_is_a_toss_up, original.continuations, quantized.continuations)) > total / 2
    return "failed" if known and ours == total and theirs <= 1 and not by_chance else "inconclusive", detail


def _chat(original: Behaviour, quantized: Behaviour) -> Judgement:
    theirs, ours = original.replies.get("chat", _NO_REPLY), quantized.replies["chat"]
    if _is_empty(ours) and not theirs.error and not _is_empty(theirs) and not _is_a_toss_up(theirs, ours):
        return "failed", f"The answer is empty, where the original's begins {theirs.text[:60]!r}."
    if not theirs.prompt_tokens:
        return "inconclusive", f"The original's prompt is not known: {theirs.error}."
    if ours.prompt_tokens == theirs.prompt_tokens:
        return "passed", f"A chat becomes the same {len(ours.prompt_tokens)} tokens as for the original."
    if original.template_reads_clock:
        return "inconclusive", "The prompt differs from the original's, but the template puts the date into it."
    pairs = zip([*ours.prompt_tokens, None], [*theirs.prompt_tokens, None], strict=False)
    position = next(index for index, (one, other) in enumerate(pairs) if one != other)
    return "failed", (
        f"A chat becomes {len(ours.prompt_tokens)} tokens, and {len(theirs.prompt_tokens)} for the original. "
        f"They part at position {position}."
    )


def _image(original: Behaviour, quantized: Behaviour) -> Judgement:
    ours = [quantized.replies[colour] for colour in COLOURS]
    theirs = [original.replies.get(colour, _NO_REPLY) for colour in COLOURS]
    answers = " and ".join(repr(reply.text.strip()[:40]) for reply in ours)
    if ours[0].first_logprobs == ours[1].first_logprobs:
        return "failed", "A red and a blue image give identical predictions, so the image never reaches the model."
    if any(reply.error for reply in theirs):
        return "inconclusive", f"A red and a blue image give {answers}, but the original gave no answer to compare."
    named_by_us, named_by_them = (
        [colour in reply.text.lower() for colour, reply in zip(COLOURS, side, strict=True)] for side in (ours, theirs)
    )
    if all(named_by_them):
        if any(named_by_us):
            return "passed", f"A red and a blue image give {answers}."
        return "failed", f"A red and a blue image give {answers}, where the original names both colours."
    if any(other.tokens[0] in reply.first_logprobs for reply, other in zip(ours, theirs, strict=True)):
        return "passed", "The image changes the predictions, and the original's first token is among the likeliest."
    return "failed", f"A red and a blue image give {answers}, far from the original's predictions."


def _tools(original: Behaviour, quantized: Behaviour) -> Judgement:
    ours = quantized.replies["tools"]
    for name, arguments in ours.tool_calls:
        if name == TOOL_NAME and _is_json_object(arguments):
            return "passed", f"The parser returned {name}({arguments[:80]})."
    if _TOOL_CALL.search(original.replies.get("tools", _NO_REPLY).marked_text):
        return "failed", f"The original calls the tool, but the parser found no valid call in {ours.text[:120]!r}."
    return "inconclusive", "No call came back, and the original was not seen to make one either."


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def _reasoning(original: Behaviour, quantized: Behaviour) -> Judgement:
    theirs, ours = original.replies.get("reasoning", _NO_REPLY), quantized.replies["reasoning"]
    # Some parsers take any text without an end mark for reasoning, so that alone would pass a model that never thinks.
    marks = _THINKING_MARK.findall(theirs.prompt_ending + theirs.marked_text[:24])
    if theirs.error or not marks or re.search("/|end", marks[-1], re.IGNORECASE):
        return "inconclusive", "The original was not seen to think before it answers."
    if ours.reasoning.strip() and not _THINKING_MARK.search(ours.text):
        return "passed", f"The parser returned reasoning that begins {ours.reasoning.strip()[:60]!r}."
    return "failed", f"The original thinks first, but the parser set no reasoning apart from {ours.text[:120]!r}."
