"""The plan, as the API shows it and as steps read it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from app.core.errors import Problem
from app.core.spec.recipe import Backend, Method, SaveFormat

WeightFormat = Literal["gptq", "pack-quantized", "nvfp4-pack-quantized"]


class _Part(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class ModelRef(_Part):
    id: str
    """A Hub id or an absolute folder path."""
    commit: str | None = None
    """The pinned commit of a Hub model."""
    fingerprint: str
    """Changes whenever the model does: the commit, or a digest of a folder's names, sizes and times."""
    license: str | None = None
    """From the model's card. Null when it states none."""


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


class ModuleGroup(_Part):
    name: str
    quantized: bool
    modules: int
    parameters: int
    reason: str | None = None
    """Why the group is left alone."""
    example: str


class ModulePlan(_Part):
    quantized: int = 0
    parameter_share: float = 0
    """The share of the saved model's parameters that is quantized."""
    groups: list[ModuleGroup] = []


class Output(_Part):
    format: WeightFormat
    model_type: str
    architecture: str | None
    prefixes: list[str]
    """How the saved tensors' names begin, such as `model.language_model.*`."""
    has_vision: bool
    language_model_only: bool
    """The config is composite but there are no vision weights, so vLLM needs `--language-model-only`."""
    min_vllm: str


class Estimate(_Part):
    output_bytes: int = 0
    vram_bytes: int = 0
    """The least GPU memory for the quantize stage. With more, batches grow."""
    ram_bytes: int = 0
    disk_bytes: int = 0
    serve_bytes: int = 0
    """The least GPU memory, over all cards, for the verify stage."""


class CardFit(_Part):
    memory_gib: float
    cards: int | None
    """The smallest valid tensor-parallel size that fits; null when none does."""


class Serving(_Part):
    max_model_len: int
    kv_cache_bytes: int
    """For one sequence of `max_model_len` tokens, on one card."""
    cards: list[CardFit]


class Plan(_Part):
    """When the model cannot be read at all, only `problems` is filled."""

    source: SourceModel | None = None
    wrapper: ModelRef | None = None
    method: Method | None = None
    """The spec's method with its defaults resolved."""
    backend: Backend | None = None
    save_format: SaveFormat | None = None
    output: Output | None = None
    modules: ModulePlan = ModulePlan()
    estimate: Estimate = Estimate()
    tensor_parallel_sizes: list[int] = []
    serving: Serving | None = None
    target_vllm: str | None = None
    problems: list[Problem] = []
    warnings: list[Problem] = []


class AcceptedPlan(Plan):
    """A plan with no problems, so every part is there. Jobs hold these."""

    source: SourceModel
    method: Method
    backend: Backend
    save_format: SaveFormat
    output: Output
    serving: Serving
