"""The requests that both models get, and the record of their replies."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from app.core.families import family_of
from app.core.plan.types import AcceptedPlan
from app.core.proof.quality import Tokens

Topic = Literal["chat", "red", "blue", "tools", "reasoning"]
COLOURS: tuple[Topic, ...] = ("red", "blue")

CONTINUATIONS = 4
CONTINUATION_TOKENS = 24
_OPENING_TOKENS = 32

TOOL_NAME = "get_weather"
TOOL_ARGUMENT = "Paris"
_TOOL = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "Get the current weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
_COLOUR_QUESTION = "What color is this image? Answer in one word."


@dataclass(frozen=True)
class Question:
    text: str
    max_tokens: int
    template_options: dict[str, bool]
    image_colour: str | None = None
    tools: list[dict[str, Any]] | None = None


class Reply(BaseModel):
    prompt_tokens: list[int] = []
    prompt_ending: str = ""  # Templates often open the thinking block themselves.
    tokens: list[int] = []
    text: str = ""
    marked_text: str = ""  # This keeps the special tokens, which a server leaves out.
    first_logprobs: dict[int, float] = {}  # The likeliest first tokens.
    reasoning: str = ""  # This and the next, as a server's parsers made them out.
    tool_calls: list[tuple[str, str]] = []
    error: str | None = None


class Behaviour(BaseModel):
    continuations: list[Reply]
    replies: dict[Topic, Reply]
    has_chat_template: bool = True
    template_reads_clock: bool = False


def openings(held_out: Tokens) -> list[list[int]]:
    """Prompts to continue, spread over the held-out text. All have one length, so no batch needs padding."""
    samples, length = held_out.shape
    size = min(_OPENING_TOKENS, length // 2)
    starts = [(sample, start) for start in (0, size) for sample in range(0, samples, max(samples // CONTINUATIONS, 1))]
    return [held_out[sample, start : start + size].tolist() for sample, start in starts[:CONTINUATIONS]]


def topics_for(images: bool, tools: bool, reasoning: bool) -> list[Topic]:
    optional: dict[Topic, bool] = {"red": images, "blue": images, "tools": tools, "reasoning": reasoning}
    return ["chat", *(topic for topic, wanted in optional.items() if wanted)]


def questions(plan: AcceptedPlan, topics: Iterable[Topic]) -> dict[Topic, Question]:
    switch = family_of(plan.source.model_type).reasoning_switch
    direct, thinking = ({switch: value} if switch else {} for value in (False, True))
    every: dict[Topic, Question] = {
        "chat": Question("In one sentence, what does a compiler do?", 24, direct),
        "red": Question(_COLOUR_QUESTION, 8, direct, image_colour="red"),
        "blue": Question(_COLOUR_QUESTION, 8, direct, image_colour="blue"),
        "tools": Question(f"Use the tool to get the weather in {TOOL_ARGUMENT}.", 96, direct, tools=[_TOOL]),
        "reasoning": Question("What is 17 times 23?", 16, thinking),
    }
    return {topic: every[topic] for topic in topics}
