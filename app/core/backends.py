"""The programs that can carry out a plan's quantization."""

from typing import Literal

Backend = Literal["gptqmodel", "llmcompressor", "stream"]

LIBRARIES: tuple[Backend, ...] = ("gptqmodel", "llmcompressor")
