"""Mistral's dense models."""

from app.core.families.family import Family

FAMILIES = (
    Family(
        "Mistral",
        ("mistral",),
        {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131_072},
        full_attention_every=0,
    ),
)
