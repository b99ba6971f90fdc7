"""Qwen2 and Qwen2.5, dense and with experts."""

from app.core.families.family import Family

_DEFAULTS = {"use_sliding_window": False, "max_position_embeddings": 32_768}

FAMILIES = (
    Family("Qwen2", ("qwen2",), _DEFAULTS, tool_call_parser="hermes"),
    Family(
        "Qwen2 MoE",
        ("qwen2_moe",),
        _DEFAULTS | {"norm_topk_prob": False, "num_attention_heads": 16},
        cache_scales_since_vllm="0.23",
        tool_call_parser="hermes",
    ),
)
