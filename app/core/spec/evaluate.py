"""The part of a spec that asks for coding scores."""

from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, StrictInt, StringConstraints, field_validator, model_validator

from app.core.fields import Section

Suite = Literal["humaneval_plus", "mbpp_plus"]
MaxTokens = Annotated[int, Field(ge=16, le=131_072)]
_SwitchName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,63}$")]
_SwitchValue = StrictBool | StrictInt | Annotated[str, StringConstraints(max_length=256)]

# Room for nearly every task in a chat template. The few longer ones get less room for their answer.
PROMPT_TOKENS = 512


class Mode(Section):
    name: str = Field(pattern=r"^\w[\w .,=+-]{0,47}$")
    temperature: float = Field(default=0, ge=0, le=2)
    top_p: float = Field(default=0.95, gt=0, le=1)
    chat_template_kwargs: dict[_SwitchName, _SwitchValue] = Field(default={}, max_length=8)
    """Switches of the chat template, such as `enable_thinking: false`."""
    max_tokens: MaxTokens | None = None
    """Unset: `evaluate.max_tokens`. Reasoning needs thousands."""

    @field_validator("chat_template_kwargs")
    @classmethod
    def _no_template(cls, switches: dict[str, object]) -> dict[str, object]:
        if "chat_template" in switches:
            raise ValueError("a spec cannot replace the chat template")
        return switches


class Evaluate(Section):
    suites: list[Suite] = Field(default=["humaneval_plus"], min_length=1, max_length=2)
    modes: list[Mode] = Field(default=[Mode(name="greedy")], min_length=1, max_length=8)
    max_tokens: MaxTokens = 768
    """The longest answer."""
    limit: int | None = Field(default=None, ge=1)
    """Run only this many tasks of each suite, evenly spread. The report and the card say so."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    compare_original: bool = False
    """Score the original too."""

    @model_validator(mode="after")
    def _no_repeats(self) -> Self:
        if len(set(self.suites)) < len(self.suites) or len({mode.name for mode in self.modes}) < len(self.modes):
            raise ValueError("name each suite and each mode once")
        return self

    def max_tokens_of(self, mode: Mode) -> int:
        return mode.max_tokens or self.max_tokens

    @property
    def context_tokens(self) -> int:
        """The context that the server needs."""
        return PROMPT_TOKENS + max(map(self.max_tokens_of, self.modes))
