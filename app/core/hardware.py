"""Kinds of GPU, and what a worker reports about its machine."""

from enum import StrEnum

from pydantic import BaseModel

# Each of NVIDIA's generations, with the compute capability at which it starts.
GENERATIONS = {"Volta": 7.0, "Turing": 7.5, "Ampere": 8.0, "Ada": 8.9, "Hopper": 9.0, "Blackwell": 10.0}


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


class WorkerFacts(BaseModel):
    pool: Stage
    gpus: list[Gpu] = []
    ram_bytes: int
    disk_bytes: int
    # The keys are distribution names. "vllm" and "vllm:transformers" describe vLLM's own environment.
    versions: dict[str, str] = {}
    sandbox: bool = False
    can_publish: bool = False
