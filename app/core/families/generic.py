"""The rules for a model of no known family."""

from app.core.families import mixtral, qwen3_5
from app.core.families.family import Family, Projection

# Their projections are transposed convolutions, which no quantizer here handles.
WITHOUT_LINEAR_LAYERS = ("gpt2",)

GENERIC = Family(
    "generic",
    (),
    backends=("llmcompressor", "gptqmodel"),
    min_vllm=None,
    projections={
        **mixtral.PROJECTIONS,
        **qwen3_5.PROJECTIONS,
        **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), Projection("replicated", fused_into="fused_qkv_a_proj")),
        **dict.fromkeys(("dense", "dense_4h_to_h", "fc2"), Projection("row")),
    },
)
