"""What must be known about a model family. The defaults describe a Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from app.core.backends import LIBRARIES, Backend
from app.core.families.attention import Attention, DeltaNet, FullAttention, SlidingAttention


@dataclass(frozen=True, slots=True)
class Projection:
    """How vLLM builds a projection. Tensor parallelism splits a `column` one's outputs and a `row` one's inputs."""

    split: Literal["column", "row", "replicated"] = "column"
    fused_into: str | None = None  # vLLM loads all projections with this name as one layer, in one scheme.
    by_key_value_heads: bool = False  # It is split no further than one key-value head for each GPU.


PLAIN_COLUMN = Projection()
USUAL_PROJECTIONS = {
    "q_proj": Projection(fused_into="qkv_proj"),
    "k_proj": Projection(fused_into="qkv_proj", by_key_value_heads=True),
    "v_proj": Projection(fused_into="qkv_proj", by_key_value_heads=True),
    "gate_proj": Projection(fused_into="gate_up_proj"),
    "up_proj": Projection(fused_into="gate_up_proj"),
    **dict.fromkeys(("o_proj", "out_proj", "down_proj", "output_linear"), Projection("row")),
}
USUAL_BLOCKS = ({"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_proj", "up_proj", "down_proj"})
USUAL_ATTENTION: dict[str, type[Attention]] = {
    "full_attention": FullAttention,
    "sliding_attention": SlidingAttention,
    "linear_attention": DeltaNet,
}
_USUAL_NORM_READERS: dict[str, tuple[str, ...]] = {
    "input_layernorm": ("self_attn", "linear_attn"),
    "post_attention_layernorm": ("mlp",),
}
_USUAL_COMPOSITE_NAMES = (
    ("model.language_model.", "language_model.model."),
    ("model.visual.", "visual."),
    ("model.vision_tower.", "vision_tower."),
    ("model.multi_modal_projector.", "multi_modal_projector."),
    ("lm_head.", "language_model.lm_head."),
)
# Loaders assume these where a language model's config is silent. Each family lists only where it differs.
_USUAL_DEFAULTS: dict[str, object] = {
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": False,
    "sliding_window": None,
    "partial_rotary_factor": 1,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "is_causal": True,
    "use_bidirectional_attention": False,
}


@dataclass(frozen=True)
class FusedExperts:
    """A layer's experts as 3-D tensors: [experts, 2 x inner, hidden] and [experts, hidden, inner]."""

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"


@dataclass(frozen=True)
class Wrapper:
    """The composite class around a language model, for `full_wrapper`."""

    model_type: str
    architecture: str
    text_only_since_vllm: str  # This is the first version seen to load the language model without the wrapper.
    processor_files: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]
    own_defaults: Mapping[str, object] = field(default_factory=dict)
    backends: tuple[Backend, ...] = ("stream", *LIBRARIES)  # `auto` picks the first that can do what is asked.

    projections: Mapping[str, Projection] = field(default_factory=USUAL_PROJECTIONS.copy)
    blocks: tuple[set[str], ...] = USUAL_BLOCKS  # A block that has part of one of these sets must have all of it.
    attention: Mapping[str, type[Attention]] = field(default_factory=USUAL_ATTENTION.copy)  # The keys are layer types.
    # Without `layer_types`, every so many layers has full attention and the rest have a window. Zero means none has.
    full_attention_every: int = 1

    fused_experts: FusedExperts = FusedExperts()
    published_fused: bool = False  # The libraries can read only the layout that a family is published in.
    expert_projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    text_architecture: str | None = None  # This is the class of the language model alone.
    wrapper: Wrapper | None = None
    composite_names: tuple[tuple[str, str], ...] = _USUAL_COMPOSITE_NAMES  # vLLM replaces these prefixes as it loads.

    # Each norm of a layer, with the blocks that read its output. Smoothing moves a factor from the one to the others.
    norm_readers: Mapping[str, tuple[str, ...]] = field(default_factory=_USUAL_NORM_READERS.copy)
    norm_offset: float = 0  # A norm multiplies by its weight plus this.

    min_vllm: str | None = "0.10"  # None means that it is not known.
    cache_scales_since_vllm: str = "0.10"
    head_since_vllm: str | None = "0.20"  # None means that vLLM's class takes its logits from the embeddings.
    stretches_context: bool = True  # vLLM multiplies the context by the factor of a linear or dynamic RoPE.
    float16_safe: bool = True
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    reasoning_switch: str | None = None  # This key of `chat_template_kwargs` turns thinking on and off.
    parser_packages: Mapping[str, str] = field(default_factory=dict)  # A parser needs its package beside vLLM.

    @property
    def known(self) -> bool:
        return bool(self.model_types)

    @property
    def config_defaults(self) -> dict[str, object]:
        return {**_USUAL_DEFAULTS, **self.own_defaults} if self.known else {}

    def projection(self, name: str) -> Projection:
        return self.projections.get(name, PLAIN_COLUMN)
