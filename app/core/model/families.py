"""All that is known about each model family. A new family is one new entry."""

from dataclasses import dataclass, field
from typing import Any

from app.core.spec.recipe import Backend

# vLLM loads each group as one layer, so its members need one precision and, in NVFP4, one global scale.
FUSED_GROUPS: dict[str, tuple[str, ...]] = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
# In a known family, a block that has part of one of these sets has all of it.
BLOCK_PROJECTIONS = (
    {"q_proj", "k_proj", "v_proj", "o_proj"},
    {"in_proj_qkv", "in_proj_z", "out_proj"},
    {"gate_proj", "up_proj", "down_proj"},
    {"w1", "w2", "w3"},
)
# Tensor parallelism splits the input of these, and the output of every other projection.
ROW_PARALLEL = frozenset({"o_proj", "out_proj", "down_proj", "w2", "dense", "dense_4h_to_h", "fc2", "output_linear"})
_LIBRARIES: tuple[Backend, ...] = ("gptqmodel", "llmcompressor")
# What loaders assume where a language model's config is silent. Each family lists only where it differs.
_USUAL_DEFAULTS: dict[str, object] = {
    "num_attention_heads": 32,
    "hidden_act": "silu",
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
_QWEN: dict[str, object] = {"use_sliding_window": False}
_QWEN_MOE = _QWEN | {"norm_topk_prob": False}
_GEMMA: dict[str, object] = {
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_activation": "gelu_pytorch_tanh",
    "head_dim": 256,
    "tie_word_embeddings": True,
}
_WINDOWED_GEMMA = _GEMMA | {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "query_pre_attn_scalar": 256,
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
    text_only_since_vllm: str  # The first version seen to load the language model without the wrapper.
    processor_files: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]
    text_architecture: str | None = None  # The class of the language model alone.
    wrapper: Wrapper | None = None
    fused_experts: FusedExperts = FusedExperts()
    published_fused: bool = False  # The libraries can read only the layout that a family is published in.
    expert_projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    backends: tuple[Backend, ...] = ("stream", *_LIBRARIES)  # `auto` picks the first that can do what is asked.
    min_vllm: str = "0.10"
    float16_safe: bool = True
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    reasoning_switch: str | None = None  # The `chat_template_kwargs` key that turns thinking on and off.
    parser_packages: dict[str, str] = field(default_factory=dict)  # What a parser needs beside vLLM.
    own_defaults: dict[str, object] = field(default_factory=dict)
    full_attention_every: int = 1  # Without `layer_types`, the layers between have a sliding window. 0: all have.

    @property
    def known(self) -> bool:
        return bool(self.model_types)

    @property
    def config_defaults(self) -> dict[str, object]:
        return _USUAL_DEFAULTS | self.own_defaults if self.known else {}


def _qwen3_5(name: str, model_type: str, class_prefix: str, kv_heads: int) -> Family:
    patches = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, "processor_class": "Qwen3VLProcessor"}
    shared = patches | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    image = {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "size": {"shortest_edge": 2**16, "longest_edge": 2**24},
    }
    video = {
        "video_processor_type": "Qwen3VLVideoProcessor",
        "size": {"shortest_edge": 2**12, "longest_edge": 3 * 2**23},
    }
    processor_files = {"preprocessor_config.json": shared | image, "video_preprocessor_config.json": shared | video}
    return Family(
        name,
        (model_type, f"{model_type}_text"),
        text_architecture=f"{class_prefix}ForCausalLM",
        wrapper=Wrapper(model_type, f"{class_prefix}ForConditionalGeneration", "0.32", processor_files),
        published_fused=True,
        min_vllm="0.18",
        tool_call_parser="qwen3_coder",
        reasoning_parser="qwen3",
        reasoning_switch="enable_thinking",
        own_defaults={
            "num_attention_heads": 16,
            "num_key_value_heads": kv_heads,
            "head_dim": 256,
            "partial_rotary_factor": 0.25,
        },
    )


def _qwen3(name: str, model_type: str, defaults: dict[str, object]) -> Family:
    return Family(
        name,
        (model_type,),
        tool_call_parser="hermes",
        reasoning_parser="qwen3",
        reasoning_switch="enable_thinking",
        own_defaults=defaults,
    )


GENERIC = Family("generic", (), backends=("llmcompressor", "gptqmodel"))
FAMILIES = (
    _qwen3_5("Qwen3.5/3.6", "qwen3_5", "Qwen3_5", kv_heads=4),
    _qwen3_5("Qwen3.5/3.6 MoE", "qwen3_5_moe", "Qwen3_5Moe", kv_heads=2),
    _qwen3("Qwen3", "qwen3", _QWEN | {"head_dim": 128}),
    _qwen3("Qwen3 MoE", "qwen3_moe", _QWEN_MOE | {"num_key_value_heads": 4}),
    Family("Qwen2", ("qwen2",), tool_call_parser="hermes", own_defaults=_QWEN),
    Family(
        "Qwen2 MoE", ("qwen2_moe",), tool_call_parser="hermes", own_defaults=_QWEN_MOE | {"num_attention_heads": 16}
    ),
    Family(
        "Cohere2 MoE",
        ("cohere2_moe",),
        min_vllm="0.21",
        reasoning_parser="cohere_command4",
        reasoning_switch="reasoning",
        parser_packages={"cohere_command4": "cohere_melody"},
        own_defaults={
            "num_attention_heads": 64,
            "head_dim": 128,
            "sliding_window": 4096,
            "tie_word_embeddings": True,
            "norm_topk_prob": True,
            "expert_selection_fn": "softmax",
        },
    ),
    Family("Llama", ("llama",)),
    Family(
        "Mistral", ("mistral",), own_defaults={"num_key_value_heads": 8, "sliding_window": 4096}, full_attention_every=0
    ),
    Family(
        "Mixtral",
        ("mixtral",),
        expert_projections=("w1", "w3", "w2"),
        backends=_LIBRARIES,
        own_defaults={"num_key_value_heads": 8},
    ),
    Family("Gemma", ("gemma",), backends=_LIBRARIES, own_defaults=_GEMMA | {"num_attention_heads": 16}),
    Family(
        "Gemma 2",
        ("gemma2",),
        float16_safe=False,
        backends=_LIBRARIES,
        own_defaults=_WINDOWED_GEMMA | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
        full_attention_every=2,
    ),
    Family(
        "Gemma 3",
        ("gemma3", "gemma3_text"),
        text_architecture="Gemma3ForCausalLM",
        float16_safe=False,
        backends=_LIBRARIES,
        own_defaults=_WINDOWED_GEMMA,
        full_attention_every=6,
    ),
    Family(
        "Granite MoE",
        ("granitemoe",),
        fused_experts=FusedExperts("input_linear.weight", "output_linear.weight"),
        published_fused=True,
        backends=("llmcompressor",),
        min_vllm="0.32",  # vLLM 0.26 looks for unfused experts under other names.
    ),
    Family("SmolVLM", ("idefics3", "smolvlm"), text_architecture="LlamaForCausalLM", backends=("llmcompressor",)),
)
_BY_MODEL_TYPE = {model_type: family for family in FAMILIES for model_type in family.model_types}


def family_of(model_type: str) -> Family:
    return _BY_MODEL_TYPE.get(model_type, GENERIC)
