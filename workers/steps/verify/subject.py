"""A model under test, whichever engine runs it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol

from app.core.proof.behaviour import CONTINUATION_TOKENS, Behaviour, Question, Reply, Topic, openings
from app.core.proof.quality import Scores, Tokens

if TYPE_CHECKING:
    from PIL.Image import Image

_IMAGE_SIZE = (256, 64)  # Wide, since some processors cut a square into 17 tiles.


class Subject(Protocol):
    """All decoding is greedy."""

    def score(self, tokens: Tokens, progress: Callable[[int], None]) -> Scores: ...

    def continue_texts(self, prompts: list[list[int]], max_tokens: int) -> list[Reply]: ...

    def answer(self, question: Question) -> Reply: ...

    def seconds_to_generate(self, prompt: list[int], count: int) -> float: ...


def observe(subject: Subject, held_out: Tokens, questions: Mapping[Topic, Question]) -> Behaviour:
    return Behaviour(
        continuations=subject.continue_texts(openings(held_out), CONTINUATION_TOKENS),
        replies={topic: subject.answer(question) for topic, question in questions.items()},
    )


def plain_image(colour: str) -> "Image":
    from PIL import Image

    return Image.new("RGB", _IMAGE_SIZE, colour)
