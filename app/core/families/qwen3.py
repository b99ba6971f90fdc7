"""Qwen3, dense and with experts."""

from app.core.families.family import Family


def _qwen3(name: str, model_type: str, defaults: dict[str, object]) -> Family:
    return Family(
        name,
        (model_type,),
        {"use_sliding_window": False, "max_position_embeddings": 32_768} | defaults,
        cache_scales_since_vllm="0.10.1",
        tool_call_parser="hermes",
        reasoning_parser="qwen3",
        reasoning_switch="enable_thinking",
    )


FAMILIES = (
    _qwen3("Qwen3", "qwen3", {"head_dim": 128}),
    _qwen3("Qwen3 MoE", "qwen3_moe", {"norm_topk_prob": False, "num_key_value_heads": 4}),
)
