"""Qwen3.5 and 3.6, dense and with experts. They mix Gated DeltaNet with full attention, and have a vision tower."""

from app.core.families.family import USUAL_BLOCKS, USUAL_PROJECTIONS, Family, Projection, Wrapper

PROJECTIONS = USUAL_PROJECTIONS | {
    **dict.fromkeys(("in_proj_qkv", "in_proj_z"), Projection(fused_into="in_proj_qkvz")),
    **dict.fromkeys(("in_proj_b", "in_proj_a"), Projection(fused_into="in_proj_ba")),
}
_PATCHES = {
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "processor_class": "Qwen3VLProcessor",
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_PROCESSOR_FILES = {
    "preprocessor_config.json": {
        **_PATCHES,
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "size": {"shortest_edge": 2**16, "longest_edge": 2**24},
    },
    "video_preprocessor_config.json": {
        **_PATCHES,
        "video_processor_type": "Qwen3VLVideoProcessor",
        "size": {"shortest_edge": 2**12, "longest_edge": 3 * 2**23},
    },
}


def _qwen3_5(name: str, model_type: str, class_prefix: str, kv_heads: int) -> Family:
    return Family(
        name,
        (model_type, f"{model_type}_text"),
        {
            "num_attention_heads": 16,
            "num_key_value_heads": kv_heads,
            "head_dim": 256,
            "partial_rotary_factor": 0.25,
            "max_position_embeddings": 32_768,
        },
        projections=PROJECTIONS,
        blocks=(*USUAL_BLOCKS, {"in_proj_qkv", "in_proj_z", "out_proj"}),
        published_fused=True,
        text_architecture=f"{class_prefix}ForCausalLM",
        wrapper=Wrapper(model_type, f"{class_prefix}ForConditionalGeneration", "0.32", _PROCESSOR_FILES),
        norm_offset=1,
        min_vllm="0.18",
        head_since_vllm="0.23",
        tool_call_parser="qwen3_coder",
        reasoning_parser="qwen3",
        reasoning_switch="enable_thinking",
    )


FAMILIES = (
    _qwen3_5("Qwen3.5/3.6", "qwen3_5", "Qwen3_5", kv_heads=4),
    _qwen3_5("Qwen3.5/3.6 MoE", "qwen3_5_moe", "Qwen3_5Moe", kv_heads=2),
)
