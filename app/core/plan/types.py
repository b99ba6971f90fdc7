"""The plan, as the API shows it and as steps read it."""

import math
from typing import Any

from pydantic import model_validator

from app.core.assignment import Assignment
from app.core.backends import Backend
from app.core.errors import Problem
from app.core.fields import Record
from app.core.model.located import ModelRef
from app.core.schemes import AnyMethod
from app.core.spec.recipe import SaveFormat


class SourceModel(ModelRef):
    model_type: str
    architecture: str | None
    family: str
    dtype: str
    parameters: int
    bytes: int
    layers: int
    hidden_size: int
    experts: int
    """Routed experts in a layer; 0 in a dense model."""
    context_length: int | None


class ModuleGroup(Record):
    name: str
    quantized: bool
    modules: int
    parameters: int
    reason: str | None = None
    """Why the group is left alone."""
    example: str


class ModulePlan(Record):
    quantized: int = 0
    parameter_share: float = 0
    """The share of the saved model's parameters that is quantized."""
    groups: list[ModuleGroup] = []


class Output(Record):
    format: str
    """How the quantized weights are stored, such as `gptq` or `nvfp4-pack-quantized`."""
    model_type: str
    architecture: str | None
    prefixes: list[str]
    """How the saved tensors' names begin, such as `model.language_model.*`."""
    has_vision: bool
    language_model_only: bool
    """The config is composite but there are no vision weights, so vLLM needs `--language-model-only`."""
    min_vllm: str | None
    """The lowest vLLM that loads the checkpoint. Null when the family is not known; `schemes` still have theirs."""


class SchemePlan(Record):
    """One of the checkpoint's schemes, or its KV cache."""

    label: str
    arithmetic: str | None = None
    """The bits of weights and activations on a GPU that runs it natively, such as `W8A8`."""
    modules: int
    parameters: int = 0
    bytes: int
    min_vllm: str
    min_compute_capability: float
    below_compute_capability: float | None = None
    """Set when GPUs from this capability on cannot run it."""
    native_on: list[str]
    """The generations of NVIDIA GPUs that run it as it is meant, such as `Hopper`."""
    weights_only_on: list[str]
    """The generations on which vLLM runs it with 16-bit activations instead."""

    def runs_on(self, capability: float) -> bool:
        return self.min_compute_capability <= capability < (self.below_compute_capability or math.inf)


class Estimate(Record):
    output_bytes: int = 0
    vram_bytes: int = 0
    """The least GPU memory for the quantize stage. With more, batches grow."""
    ram_bytes: int = 0
    disk_bytes: int = 0
    serve_bytes: int = 0
    """The least GPU memory, over all GPUs, for the verify stage."""


class CardFit(Record):
    memory_gib: float
    cards: int | None
    """The smallest valid tensor-parallel size that fits; null when none does."""


class Serving(Record):
    max_model_len: int
    kv_cache_bytes: int
    """The cache for one sequence of `max_model_len` tokens, on one GPU."""
    cards: list[CardFit]


class Plan(Record):
    """When the model cannot be read at all, only `problems` is filled."""

    source: SourceModel | None = None
    wrapper: ModelRef | None = None
    method: AnyMethod | None = None
    """The spec's method with its defaults resolved."""
    assignment: Assignment = Assignment()
    backend: Backend | None = None
    save_format: SaveFormat | None = None
    output: Output | None = None
    modules: ModulePlan = ModulePlan()
    schemes: list[SchemePlan] = []
    estimate: Estimate = Estimate()
    tensor_parallel_sizes: list[int] = []
    serving: Serving | None = None
    target_vllm: str | None = None
    problems: list[Problem] = []
    warnings: list[Problem] = []


class AcceptedPlan(Plan):
    """A plan with no problems, so every part is there. Jobs hold these."""

    source: SourceModel
    method: AnyMethod
    backend: Backend
    save_format: SaveFormat
    output: Output
    serving: Serving

    @model_validator(mode="before")
    @classmethod
    def _assign_released_plans(cls, data: Any) -> Any:
        """The first release stored plans with a method and no assignment."""
        if isinstance(data, dict) and "assignment" not in data:
            return data | {"assignment": {"groups": [{"method": data.get("method")}]}}
        return data
