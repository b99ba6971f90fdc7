"""The parts of a spec that, with the method, decide the checkpoint's bytes."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from app.core.fields import Section
from app.core.schemes import AnyMethod

BUILTIN_DATASET = "builtin:python"
# Only a calibrated build reads these fields of `calibration`. The others also choose the text that verifies it.
SAMPLING_FIELDS = frozenset({"samples", "max_length", "seed"})

SaveFormat = Literal["native", "full_wrapper"]
Pattern = Annotated[str, Field(min_length=1, max_length=256)]


class Modules(Section):
    preset: Literal["all_linear", "mlp_only"] = "all_linear"
    ignore: list[Pattern] = Field(default=[], max_length=64)
    """Modules to leave alone: a dotted part of a name, a glob, or `re:` and a regular expression."""
    text_only: bool = False
    """Take only the language model of a composite model."""


class Rule(Section):
    match: list[Pattern] = Field(min_length=1, max_length=256)
    """Patterns as in `modules.ignore`. They may also take in `lm_head`, and what the preset leaves alone."""
    method: AnyMethod

    @field_validator("match", mode="before")
    @classmethod
    def _accept_one_pattern(cls, match: object) -> object:
        return [match] if isinstance(match, str) else match


class Calibration(Section):
    dataset: str = Field(default=BUILTIN_DATASET, min_length=1, max_length=1024)
    """A Hub data set, an uploaded data set's id, an absolute file path, or `builtin:python`."""
    config: str | None = Field(default=None, max_length=256)
    split: str | None = Field(default=None, max_length=256)
    column: str | None = Field(default=None, max_length=256)
    samples: int = Field(default=256, ge=1, le=16_384)
    max_length: int = Field(default=1024, ge=16, le=131_072)
    """Tokens in each sample."""
    seed: int = Field(default=0, ge=0, lt=2**32)

    @field_validator("dataset")
    @classmethod
    def _accept_hub_url(cls, dataset: str) -> str:
        page = re.fullmatch(r"(?:https?://)?(?:huggingface\.co|hf\.co)/datasets/([\w.-]+/[\w.-]+)/?", dataset.strip())
        return page[1] if page else dataset.strip()
