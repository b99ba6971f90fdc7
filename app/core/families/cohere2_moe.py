"""Cohere's mixture of experts, in which attention and the MLP run side by side on one norm's output."""

from app.core.families.family import Family

_DEFAULTS = {
    "num_attention_heads": 64,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "norm_topk_prob": True,
    "expert_selection_fn": "softmax",
}

FAMILIES = (
    Family(
        "Cohere2 MoE",
        ("cohere2_moe",),
        _DEFAULTS,
        norm_readers={"input_layernorm": ("self_attn", "mlp")},
        min_vllm="0.21",
        head_since_vllm=None,
        reasoning_parser="cohere_command4",
        reasoning_switch="reasoning",
        parser_packages={"cohere_command4": "cohere_melody"},
    ),
)
