import numpy as np
import pytest

from app.core.proof.behaviour import Behaviour, Reply, openings
from app.core.proof.probes import judge

PROSE = Reply(tokens=list(range(24)), text="some words")
LOOP = Reply(tokens=[1, 2, 3] + [7, 8] * 11, text="!?" * 11)
SILENCE = Reply(tokens=[2], text=" ")
CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "Paris"}}</tool_call>'


def behaviour(continuations=(PROSE,) * 4, **replies):
    return Behaviour(continuations=list(continuations), replies=replies)


def status(name, original, quantized, skipped=None):
    return {probe.name: probe.status for probe in judge(original, quantized, True, skipped or {})}.get(name)


def said(text, **fields):
    return Reply(**{"prompt_tokens": [1, 2, 3], "tokens": [9], "text": text, "marked_text": text} | fields)


@pytest.mark.parametrize(("name", "bad"), [("repetition", LOOP), ("generation", SILENCE)])
@pytest.mark.parametrize(
    ("theirs", "ours", "expected"), [(0, 0, "passed"), (0, 1, "passed"), (1, 4, "failed"), (4, 4, "inconclusive")]
)
def test_bad_continuations_count_against_the_originals(name, bad, theirs, ours, expected):
    original, quantized = (behaviour([bad] * count + [PROSE] * (4 - count)) for count in (theirs, ours))
    assert status(name, original, quantized) == expected


@pytest.mark.parametrize(
    ("likeliest", "expected"), [({1: -6.0}, "inconclusive"), ({1: -0.5}, "failed"), ({99: -6.0}, "failed")]
)
def test_a_babbling_original_excuses_only_a_loop_that_it_might_have_begun_itself(likeliest, expected):
    original = behaviour([PROSE.model_copy(update={"first_logprobs": likeliest})] * 4)
    assert status("repetition", original, behaviour([LOOP] * 4)) == expected


def test_a_loop_is_not_judged_without_the_originals_continuations():
    assert status("repetition", behaviour([Reply(error="slow")] * 4), behaviour([LOOP] * 4)) == "inconclusive"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (said("Another answer."), "passed"),
        (said("An answer.", prompt_tokens=[0, 1, 2, 3]), "failed"),
        (said("An answer.", prompt_tokens=[1, 2]), "failed"),
        (said(""), "failed"),
        (Reply(error="400 no chat template"), "failed"),
    ],
)
def test_a_chat_must_become_the_originals_tokens_and_get_an_answer(reply, expected):
    assert status("chat_template", behaviour(chat=said("An answer.")), behaviour(chat=reply)) == expected


def test_a_template_with_the_date_may_differ_after_midnight():
    original = behaviour(chat=said("Yes")).model_copy(update={"template_reads_clock": True})
    assert status("chat_template", original, behaviour(chat=said("Yes", prompt_tokens=[1, 5, 3]))) == "inconclusive"


def sight(red, blue, likeliest=({9: -1.0}, {9: -2.0})):
    return behaviour(red=said(red, first_logprobs=likeliest[0]), blue=said(blue, first_logprobs=likeliest[1]))


@pytest.mark.parametrize(
    ("original", "quantized", "expected"),
    [
        (sight("Red.", "Blue."), sight("red", "blue"), "passed"),
        (sight("Red.", "Blue."), sight("Black.", "Black."), "failed"),
        (sight("xq", "zz"), sight("xq", "zy"), "passed"),
        (sight("xq", "zz"), sight("xq", "xq", ({9: -1.0}, {9: -1.0})), "failed"),
        (sight("xq", "zz"), sight("a", "b", ({4: -1.0}, {5: -1.0})), "failed"),
        (behaviour(), sight("red", "blue"), "inconclusive"),
    ],
)
def test_an_image_must_reach_the_model_as_it_does_the_original(original, quantized, expected):
    assert status("image", original, quantized) == expected


@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [
        (said(CALL), said("", tool_calls=[("get_weather", '{"city": "Paris"}')]), "passed"),
        (said(CALL), said(CALL), "failed"),
        (said(CALL), said("", tool_calls=[("get_weather", '{"city": ')]), "failed"),
        (said("<function=get_weather>\n<parameter=city>\nParis"), said("It is sunny."), "failed"),
        (said("I could use get_weather for Paris."), said("It is sunny."), "inconclusive"),
        (Reply(error="TemplateError: no tools"), Reply(error="400 no tools"), "inconclusive"),
    ],
)
def test_a_tool_call_is_owed_only_when_the_original_makes_one(theirs, ours, expected):
    assert status("tool_calls", behaviour(tools=theirs), behaviour(tools=ours)) == expected


@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [
        (said("<think>\nSo"), said("", reasoning="So"), "passed"),
        (said("So", prompt_ending="assistant\n<think>\n"), said("", reasoning="So"), "passed"),
        (said("<|START_THINKING|>So"), said("So 17 times"), "failed"),
        (said("babble"), said("", reasoning="babble"), "inconclusive"),
        (said("391", prompt_ending="<think>\n\n</think>\n\n"), said("391"), "inconclusive"),
    ],
)
def test_reasoning_is_owed_only_when_the_original_thinks(theirs, ours, expected):
    assert status("reasoning", behaviour(reasoning=theirs), behaviour(reasoning=ours)) == expected


def test_a_probe_that_did_not_run_is_skipped_or_absent():
    assert status("tool_calls", behaviour(), behaviour(), skipped={"tools": "no parser"}) == "skipped"
    assert status("image", behaviour(), behaviour()) is None


@pytest.mark.parametrize("shape", [(2, 16), (3, 40), (16, 512)])
def test_any_held_out_set_gives_four_different_openings_of_one_length(shape):
    prompts = openings(np.arange(shape[0] * shape[1]).reshape(shape))
    assert len(set(map(tuple, prompts))) == 4
    assert len(set(map(len, prompts))) == 1
