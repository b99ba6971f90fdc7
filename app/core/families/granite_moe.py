"""IBM's Granite mixture of experts."""

from app.core.families.family import Family, FusedExperts

FAMILIES = (
    Family(
        "Granite MoE",
        ("granitemoe",),
        backends=("llmcompressor",),
        fused_experts=FusedExperts("input_linear.weight", "output_linear.weight"),
        published_fused=True,
        min_vllm="0.32",  # vLLM 0.26 looks for unfused experts under other names.
    ),
)
