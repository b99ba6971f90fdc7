"""The sizes that a config states, under whichever key it states them."""

from dataclasses import dataclass
from typing import Any

from app.core.families.attention import Attention, FullAttention, Heads, stated_count
from app.core.model.anatomy import Anatomy, Role

_CONTEXT_KEYS = (
    "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions",
    "max_sequence_length", "max_seq_length", "seq_len",
)  # fmt: skip


@dataclass(frozen=True)
class Dimensions:
    layers: int
    hidden: int
    heads: Heads
    context_length: int | None
    layer_types: tuple[str, ...]
    attention: tuple[Attention, ...]  # There is one for each layer.
    experts_per_token: int
    vision_heads: int


def dimensions_of(source: Anatomy) -> Dimensions:
    config = source.settings
    in_layers = [linear for linear in source.linears if linear.layer is not None]
    layers = stated_count(config, "num_hidden_layers", "n_layer", "num_layers")
    hidden = stated_count(config, "hidden_size", "n_embd", "d_model")
    hidden = hidden or min((item.columns for item in in_layers), default=1)
    count = stated_count(config, "num_attention_heads", "n_head", "num_heads") or 1
    heads = Heads(
        count,
        key_value=stated_count(config, "num_key_value_heads", "num_kv_heads") or count,
        width=stated_count(config, "head_dim") or hidden // count,
    )
    layer_types = _layer_types(source)
    kinds = {name: source.family.attention.get(name, FullAttention).of(config, heads) for name in set(layer_types)}
    return Dimensions(
        layers=layers or len({item.layer for item in in_layers}),
        hidden=hidden,
        heads=heads,
        context_length=_context_length(config),
        layer_types=layer_types,
        attention=tuple(kinds[name] for name in layer_types),
        experts_per_token=stated_count(config, "num_experts_per_tok"),
        vision_heads=stated_count(source.files.config.get("vision_config"), "num_heads", "num_attention_heads"),
    )


def _context_length(config: dict[str, Any]) -> int | None:
    """vLLM takes `model_max_length` where there is one, and otherwise the least of these."""
    stated = filter(None, (stated_count(config, key) for key in _CONTEXT_KEYS))
    return stated_count(config, "model_max_length") or min(stated, default=None)


def _layer_types(source: Anatomy) -> tuple[str, ...]:
    """Where config and family are silent, every attention layer counts as full, which can only overstate the cache."""
    stated = source.files.text_config.get("layer_types")
    if isinstance(stated, list) and stated:
        return tuple(map(str, stated))
    layers = sorted({linear.layer for linear in source.linears if linear.layer is not None})
    # A kind of attention that has a module name of its own shows in the names of the tensors.
    named = {
        linear.layer: name
        for name, kind in source.family.attention.items()
        for linear in source.linears
        if kind.module != Attention.module and linear.role is Role.ATTENTION and f".{kind.module}." in linear.name
    }
    every = source.family.full_attention_every
    if every > 1:
        every = stated_count(source.settings, "sliding_window_pattern") or every
    full = {layer for layer in layers if every and (layer + 1) % every == 0}
    return tuple(named.get(layer, "full_attention" if layer in full else "sliding_attention") for layer in layers)
