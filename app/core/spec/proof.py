"""The parts of a spec that say how the checkpoint is served, checked and published."""

from typing import Annotated, Literal

from pydantic import Field

from app.core.spec.base import Section


class Serve(Section):
    dtype: Literal["auto", "float16", "bfloat16"] = "auto"
    tensor_parallel_size: int = Field(default=1, ge=1, le=64)
    max_model_len: int | None = Field(default=None, ge=64, le=16_777_216)
    vllm_version: str | None = Field(default=None, pattern=r"^\d{1,3}\.\d{1,3}(\.\d{1,3})?$")
    """The vLLM that will serve the checkpoint. Unset: the verify pool's."""
    gpu_memory_gib: float | None = Field(default=None, ge=1, le=1024)
    """Memory of one card that will serve the checkpoint."""


class Verify(Section):
    max_perplexity_ratio: float = Field(default=1.3, gt=0)
    samples: int = Field(default=16, ge=2, le=512)
    """Held-out sequences."""
    max_length: int = Field(default=512, ge=16, le=32_768)
    """Tokens in each held-out sequence."""


class Benchmark(Section):
    concurrency: list[Annotated[int, Field(ge=1, le=4096)]] = Field(default=[1, 8], min_length=1, max_length=16)
    output_tokens: list[Annotated[int, Field(ge=2, le=32_768)]] = Field(default=[64], min_length=1, max_length=8)


class Evaluate(Section):
    suites: list[Literal["humaneval_plus", "mbpp_plus"]] = Field(default=["humaneval_plus"], min_length=1)
