"""What a worker reports about its machine."""

from enum import StrEnum

from pydantic import BaseModel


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
    # By distribution name. "vllm" and "vllm:transformers" describe vLLM's own environment.
    versions: dict[str, str] = {}
    sandbox: bool = False
    can_publish: bool = False
