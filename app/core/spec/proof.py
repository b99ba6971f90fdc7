"""The parts of a spec that say how the checkpoint is served, checked and benchmarked."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from app.core.fields import Section
from app.core.hardware import GPU_MODELS

ParserName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")]
WorkloadName = Literal["short", "code", "long", "reasoning"]

UNIFIED_MEMORY_SHARE = 0.78
FIXED_KV_CACHE_SINCE_VLLM = "0.11"


class Layout(Section):
    tensor_parallel_size: int = Field(default=1, ge=1, le=64)
    """GPUs that share one copy of the model."""
    data_parallel_size: int = Field(default=1, ge=1, le=64)
    """Replicas behind one address."""

    @property
    def gpus(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size

    def describe(self) -> str:
        parallel = f"tensor parallel {self.tensor_parallel_size}"
        return parallel if self.data_parallel_size == 1 else f"{self.data_parallel_size} replicas of {parallel}"


class Serve(Layout):
    dtype: Literal["auto", "float16", "bfloat16"] = "auto"
    max_model_len: int | None = Field(default=None, ge=64, le=16_777_216)
    vllm_version: str | None = Field(default=None, pattern=r"^\d{1,3}\.\d{1,3}(\.\d{1,3})?$")
    """The vLLM that will serve the checkpoint. Unset: the verify pool's."""
    gpu: str | None = Field(default=None, max_length=64, coerce_numbers_to_str=True)
    """The GPU that will serve the checkpoint: a name such as `H100`, or a compute capability such as `8.9`."""
    gpu_memory_gib: float | None = Field(default=None, ge=1, le=1024)
    """Memory of one GPU that will serve the checkpoint. Unset: that of `gpu`."""
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    """The share of each GPU that vLLM takes. Unset: vLLM's default, or 0.78 on unified memory."""
    kv_cache_memory_bytes: int | None = Field(default=None, ge=2**20, le=2**44)
    """A fixed KV cache on each GPU, instead of all that the memory share leaves."""
    max_num_seqs: int | None = Field(default=None, ge=1, le=16_384)
    """Requests that run at once. The rest wait."""
    enforce_eager: bool = False
    """No compilation and no CUDA graphs: a quicker start, and slower tokens."""
    enable_prefix_caching: bool | None = None
    """Unset: vLLM's default for the model."""
    tool_call_parser: ParserName | None = "auto"
    """One of vLLM's parsers, `auto` for the family's, or null for none."""
    reasoning_parser: ParserName | None = "auto"
    """One of vLLM's parsers, `auto` for the family's, or null for none."""
    peer_to_peer: bool = True
    """False for GPUs with no NVLink and no PCIe peer-to-peer, where several GPUs otherwise hang."""
    unified_memory: bool = False
    """The GPU shares its memory with the host, as on a DGX Spark or a Jetson."""

    @property
    def layout(self) -> Layout:
        return Layout(tensor_parallel_size=self.tensor_parallel_size, data_parallel_size=self.data_parallel_size)

    @property
    def compute_capability(self) -> float | None:
        if self.gpu is None:
            return None
        return GPU_MODELS[self.gpu].capability if self.gpu in GPU_MODELS else float(self.gpu)

    @property
    def memory_gib(self) -> float | None:
        return self.gpu_memory_gib or (GPU_MODELS[self.gpu].memory_gib if self.gpu in GPU_MODELS else None)

    @field_validator("gpu")
    @classmethod
    def _name_a_known_gpu(cls, gpu: str | None) -> str | None:
        if gpu is None or re.fullmatch(r"[0-9]{1,2}\.[0-9]", gpu):
            return gpu
        if (name := gpu.upper().replace(" ", "").removeprefix("NVIDIA")) not in GPU_MODELS:
            raise ValueError(f"give a compute capability such as 8.9, or one of {', '.join(GPU_MODELS)}")
        return name

    @property
    def memory_share(self) -> float | None:
        """None leaves the share to vLLM."""
        return self.gpu_memory_utilization or (UNIFIED_MEMORY_SHARE if self.unified_memory else None)


class Verify(Section):
    max_perplexity_ratio: float = Field(default=1.5, gt=0)
    """The most that held-out perplexity may be, as a multiple of the original's."""
    min_top1_agreement: float = Field(default=0.3, ge=0, le=1)
    """The least share of positions at which both models rank the same token first."""
    max_kl_divergence: float = Field(default=0.5, ge=0)
    """The most that the next-token distribution may diverge from the original's, in nats a token."""
    samples: int = Field(default=16, ge=2, le=512)
    """Held-out sequences."""
    max_length: int = Field(default=512, ge=16, le=32_768)
    """The most tokens in each held-out sequence. The served context bounds it too."""
    startup_timeout_seconds: int = Field(default=1200, ge=1, le=14_400)
    """How long vLLM may take to start."""
    stall_timeout_seconds: int = Field(default=300, ge=1, le=14_400)
    """How long a running vLLM may go without answering."""


class Benchmark(Section):
    concurrency: list[Annotated[int, Field(ge=1, le=4096)]] = Field(default=[1, 8], min_length=1, max_length=16)
    output_tokens: list[Annotated[int, Field(ge=2, le=32_768)]] = Field(default=[64], min_length=1, max_length=8)
    input_tokens: int = Field(default=32, ge=4, le=1_048_576)
    """Prompt length in the concurrency sweep."""
    rounds: int = Field(default=2, ge=1, le=100)
    """Measured requests at each point, as a multiple of its concurrency."""
    workloads: list[WorkloadName] = Field(default=[], max_length=4)
    """Real prompts, one request at a time."""
    compare_original: bool = False
    """Benchmark the original too, and give the speed-up."""
    layouts: list[Layout] = Field(default=[], max_length=8)
    """Layouts to compare with the one in `serve`. Each costs a boot."""
