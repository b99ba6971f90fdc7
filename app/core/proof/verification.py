"""The `verification` report."""

from typing import Literal

from app.core.fields import Record
from app.core.serving.command import Difference

Engine = Literal["vllm", "transformers"]
ProbeName = Literal["finite", "generation", "repetition", "chat_template", "image", "tool_calls", "reasoning"]
ProbeStatus = Literal["passed", "failed", "inconclusive", "skipped"]


class Probe(Record):
    name: ProbeName
    status: ProbeStatus
    """`inconclusive`: it ran, but the original gives nothing to judge by. `skipped`: it could not run."""
    detail: str


class Limit(Record):
    name: Literal["perplexity_ratio", "top1_agreement", "kl_divergence"]
    value: float
    limit: float
    passed: bool


class Quality(Record):
    """The figures are null when the checkpoint gave non-finite values."""

    perplexity: float | None = None
    baseline_perplexity: float | None = None
    perplexity_ratio: float | None = None
    perplexity_ratio_interval: tuple[float, float] | None = None
    """95%, from a paired bootstrap over the held-out sequences."""
    top1_agreement: float | None = None
    kl_divergence: float | None = None
    """KL(original, quantized) in nats a token, as `kl_method` says."""
    kl_method: str | None = None
    samples: int = 0
    tokens: int = 0
    """Positions scored."""


class Runtime(Record):
    """What ran the checkpoint."""

    engine: Engine
    engine_version: str
    gpu: str | None = None
    """Null on a CPU."""
    gpu_count: int = 0
    dtype: str | None = None
    kernel: str | None = None
    """The quantized kernels that the engine chose. Null when its log names none."""
    verified: str
    """The arithmetic that ran: `W4A16`, `W8A8`, `W4A4, emulated`, `weights only` and so on. A checkpoint with several
    schemes names each, as in `FP8 W8A8 + NVFP4 weights only`."""
    versions: dict[str, str] = {}
    arguments: list[str] = []
    """What followed `vllm` in the tested command."""
    differences: list[Difference] = []
    """The differences between the tested command and the published one."""
    kv_cache_tokens: int | None = None
    kv_cache_dtype: str | None = None
    """Set when the engine quantized its KV cache."""
    startup_seconds: float
    notes: list[str] = []
    """Fallbacks taken, and what this run does not prove."""


class Verification(Quality, Runtime):
    passed: bool
    limits: list[Limit] = []
    probes: list[Probe] = []
    tokens_per_second: float | None = None
    """One greedy request, after a warm-up."""
    sample: str | None = None
    """How the checkpoint's answer to the chat probe begins."""
