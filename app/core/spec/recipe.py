"""The parts of a spec that decide the checkpoint's bytes."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from app.core.spec.base import Section

BUILTIN_DATASET = "builtin:python"
NVFP4_GROUP_SIZE = 16

Backend = Literal["gptqmodel", "llmcompressor", "stream"]
SaveFormat = Literal["native", "full_wrapper"]


class Gptq(Section):
    """Symmetric integer weights, with 16-bit activations."""

    type: Literal["gptq"] = "gptq"
    bits: Literal[4, 8] = 4
    format: Literal["gptq", "compressed-tensors"] | None = None
    """How the integers are stored. Unset: `gptq`, except with llm-compressor, which writes only its own."""
    group_size: Literal[32, 64, 128] | None = None
    """Input columns that share a scale. Unset: the largest that divides every width."""
    qep: bool | None = None
    """Make up for the error that earlier layers put into each input. Stream backend only; there, unset means on."""
    qep_alpha: float = Field(default=0.5, gt=0, le=1)
    """How much of that error QEP makes up for."""
    scale_search: bool | None = None
    """Clip each group where that lowers its error. Stream backend only; there, unset means on."""
    act_order: bool | None = None
    """Solve the busiest inputs first, keeping groups in place. Stream backend only; there, unset means on."""


class Nvfp4(Section):
    """FP4 weights and activations, in groups of 16 with FP8 scales."""

    type: Literal["nvfp4"]
    calibrate_all_experts: bool = True
    """Send every token through every expert, so that none goes without activation scales."""


Method = Annotated[Gptq | Nvfp4, Field(discriminator="type")]


class Modules(Section):
    preset: Literal["all_linear", "mlp_only"] = "all_linear"
    ignore: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(default=[], max_length=64)
    """Modules to leave alone: a dotted part of a name, a glob, or `re:` and a regular expression."""
    text_only: bool = False
    """Take only the language model of a composite model."""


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
