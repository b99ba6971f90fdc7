"""Mixtral, whose experts call their projections w1, w2 and w3."""

from app.core.backends import LIBRARIES
from app.core.families.family import USUAL_BLOCKS, USUAL_PROJECTIONS, Family, Projection

PROJECTIONS = USUAL_PROJECTIONS | {
    "w1": Projection(fused_into="w13"),
    "w3": Projection(fused_into="w13"),
    "w2": Projection("row"),
}

FAMILIES = (
    Family(
        "Mixtral",
        ("mixtral",),
        {"num_key_value_heads": 8, "max_position_embeddings": 131_072},
        backends=LIBRARIES,
        projections=PROJECTIONS,
        blocks=(*USUAL_BLOCKS, {"w1", "w2", "w3"}),
        expert_projections=("w1", "w3", "w2"),
    ),
)
