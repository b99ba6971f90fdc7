"""The sizes that a config states, under whichever key it states them."""

from dataclasses import dataclass
from typing import Any

from app.core.model.anatomy import Anatomy


@dataclass(frozen=True)
class Dimensions:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    context_length: int | None
    sliding_window: int | None
    layer_types: tuple[str, ...]
    deltanet_key_heads: int
    deltanet_value_heads: int
    deltanet_state: int  # Values in one layer's recurrent state.
    experts_per_token: int
    vision_heads: int


def dimensions_of(source: Anatomy) -> Dimensions:
    config = source.settings
    in_layers = [linear for linear in source.linears if linear.layer is not None]
    layers = _count(config, "num_hidden_layers", "n_layer", "num_layers") or len({item.layer for item in in_layers})
    hidden = _count(config, "hidden_size", "n_embd", "d_model") or min((item.columns for item in in_layers), default=1)
    heads = _count(config, "num_attention_heads", "n_head", "num_heads") or 1
    value_heads = _count(config, "linear_num_value_heads")
    return Dimensions(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=_count(config, "num_key_value_heads", "num_kv_heads") or heads,
        head_dim=_count(config, "head_dim") or hidden // heads,
        context_length=_count(config, "max_position_embeddings", "n_positions") or None,
        sliding_window=_count(config, "sliding_window") or None,
        layer_types=_layer_types(source),
        deltanet_key_heads=_count(config, "linear_num_key_heads"),
        deltanet_value_heads=value_heads,
        deltanet_state=value_heads * _count(config, "linear_key_head_dim") * _count(config, "linear_value_head_dim"),
        experts_per_token=_count(config, "num_experts_per_tok"),
        vision_heads=_count(source.files.config.get("vision_config"), "num_heads", "num_attention_heads"),
    )


def _layer_types(source: Anatomy) -> tuple[str, ...]:
    """Where config and family are silent, every attention layer counts as full, which can only overstate the cache."""
    stated = source.files.text_config.get("layer_types")
    if isinstance(stated, list) and stated:
        return tuple(map(str, stated))
    layers = sorted({linear.layer for linear in source.linears if linear.layer is not None})
    recurrent = {linear.layer for linear in source.linears if ".linear_attn." in linear.name}
    every = source.family.full_attention_every
    if every > 1:
        every = _count(source.settings, "sliding_window_pattern") or every

    def type_of(layer: int) -> str:
        if layer in recurrent:
            return "linear_attention"
        return "full_attention" if every and (layer + 1) % every == 0 else "sliding_attention"

    return tuple(map(type_of, layers))


def _count(config: Any, *keys: str) -> int:
    values = (config.get(key) for key in keys) if isinstance(config, dict) else ()
    return next((value for value in values if type(value) is int and 0 < value < 2**40), 0)
