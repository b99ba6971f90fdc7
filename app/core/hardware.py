"""Kinds of GPU, and what a worker reports about its machine."""

from enum import StrEnum
from typing import NamedTuple

from pydantic import BaseModel

# Each of NVIDIA's generations, with the compute capability at which it starts.
GENERATIONS = {"Volta": 7.0, "Turing": 7.5, "Ampere": 8.0, "Ada": 8.9, "Hopper": 9.0, "Blackwell": 10.0}


class GpuModel(NamedTuple):
    capability: float
    memory_gib: float


GPU_MODELS = {
    "V100": GpuModel(7.0, 32), "T4": GpuModel(7.5, 15),
    "A100": GpuModel(8.0, 80), "A100-40GB": GpuModel(8.0, 40), "A10": GpuModel(8.6, 22), "A10G": GpuModel(8.6, 22),
    "A40": GpuModel(8.6, 45), "RTX3090": GpuModel(8.6, 24),
    "L4": GpuModel(8.9, 22), "L40": GpuModel(8.9, 45), "L40S": GpuModel(8.9, 45), "RTX4090": GpuModel(8.9, 24),
    "H100": GpuModel(9.0, 80), "H200": GpuModel(9.0, 141),
    "B200": GpuModel(10.0, 179), "RTX5090": GpuModel(12.0, 32), "RTXPRO6000": GpuModel(12.0, 96),
}  # fmt: skip
"""The memory is what a program can use, which with error correction on is less than the figure on the box."""


def generation_of(capability: float) -> str:
    return next((name for name, start in reversed(GENERATIONS.items()) if capability >= start), "Pascal or older")


class Stage(StrEnum):
    """A job's stages, in order. Each has a worker pool of the same name."""

    QUANTIZE = "quantize"
    VERIFY = "verify"


class Gpu(BaseModel):
    index: int
    uuid: str
    name: str
    memory_bytes: int
    compute_capability: str
    unified_memory: bool = False

    @property
    def capability(self) -> float | None:
        """None when the driver does not report one."""
        return float(self.compute_capability) if self.compute_capability.replace(".", "", 1).isdecimal() else None


class WorkerFacts(BaseModel):
    pool: Stage
    gpus: list[Gpu] = []
    ram_bytes: int
    disk_bytes: int
    # The keys are distribution names. "vllm" and "vllm:transformers" describe vLLM's own environment.
    versions: dict[str, str] = {}
    sandbox: bool = False
    can_publish: bool = False
