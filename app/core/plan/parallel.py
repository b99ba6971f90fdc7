"""Tensor-parallel sizes that vLLM can load, and the cards that the result needs."""

import math

from app.core.model.anatomy import QUANTIZABLE_ROLES
from app.core.model.dimensions import Dimensions
from app.core.model.families import ROW_PARALLEL
from app.core.plan.draft import Draft
from app.core.plan.sizes import GIB
from app.core.plan.types import CardFit, Serving
from app.core.spec import Gptq

_LARGEST_SIZE = 64
_COMMON_CARDS_GIB = (12, 16, 24, 32, 48, 80, 141)
_MEMORY_SHARE = 0.9  # vLLM's usual `--gpu-memory-utilization`.
_ENGINE_BYTES = 3 * GIB // 2  # Context, activations and CUDA graphs, on each card.
# Marlin's tiles. NVFP4's kernels take inputs in 64s.
_OUTPUT_TILE, _GPTQ_INPUT_TILE, _NVFP4_INPUT_TILE = 64, 128, 64


class Splitter:
    """Says why a tensor-parallel size cannot be used."""

    def __init__(self, draft: Draft) -> None:
        self._dimensions = draft.dimensions
        self._vision_heads = draft.dimensions.vision_heads if draft.contents.has_vision else 0
        quantized = {linear.name for linear in draft.quantized}
        input_tile = _GPTQ_INPUT_TILE if isinstance(draft.method, Gptq) else _NVFP4_INPUT_TILE
        self._widths: set[tuple[str, int, int]] = set()
        for linear in draft.source.linears:
            if linear.role not in QUANTIZABLE_ROLES:
                continue
            by_input = linear.projection in ROW_PARALLEL
            width = linear.columns if by_input else linear.rows
            # A split must keep the alignment that the whole layer has. One that has none needs no tiles.
            multiple = math.gcd(width, input_tile if by_input else _OUTPUT_TILE)
            if by_input:
                multiple = math.lcm(multiple, draft.group_size)
            self._widths.add((linear.projection, width, multiple if linear.name in quantized else 1))

    def obstacle(self, size: int) -> str | None:
        if size == 1:
            return None
        shape = self._dimensions
        for name, heads in (
            ("attention heads", shape.heads),
            ("DeltaNet key heads", shape.deltanet_key_heads),
            ("DeltaNet value heads", shape.deltanet_value_heads),
            ("vision heads", self._vision_heads),
        ):
            if heads % size:
                return f"{heads} {name} do not divide by {size}"
        if shape.kv_heads % size and size % shape.kv_heads:
            return f"{shape.kv_heads} key-value heads can be neither split nor replicated {size} ways"
        for projection, width, multiple in sorted(self._widths):
            ranks = min(size, shape.kv_heads) if projection in ("k_proj", "v_proj") else size
            if width % (ranks * multiple):
                return f"each card's {width / ranks:g} of {projection}'s width {width} is not a multiple of {multiple}"
        return None

    def valid_sizes(self) -> list[int]:
        return [size for size in range(1, _LARGEST_SIZE + 1) if self.obstacle(size) is None]


def plan_serving(draft: Draft, weight_bytes: int, sizes: list[int]) -> Serving:
    asked = draft.spec.serve.gpu_memory_gib
    fits = []
    for memory in sorted({*_COMMON_CARDS_GIB, *([asked] if asked else [])}):
        enough = (size for size in sizes if bytes_per_card(draft, weight_bytes, size) <= memory * GIB)
        fits.append(CardFit(memory_gib=memory, cards=next(enough, None)))
    cache = kv_cache_bytes(draft.dimensions, draft.max_model_len, 1)
    return Serving(max_model_len=draft.max_model_len, kv_cache_bytes=cache, cards=fits)


def bytes_per_card(draft: Draft, weight_bytes: int, size: int) -> int:
    """The card that one rank needs for the weights and one sequence of full length."""
    used = weight_bytes // size + kv_cache_bytes(draft.dimensions, draft.max_model_len, size) + _ENGINE_BYTES
    return int(used / _MEMORY_SHARE)


def kv_cache_bytes(shape: Dimensions, tokens: int, size: int) -> int:
    per_token = 2 * max(shape.kv_heads // size, 1) * shape.head_dim * 2  # Keys and values, 16 bits each.
    total = 0
    for layer_type in shape.layer_types:
        if layer_type == "linear_attention":
            total += 4 * shape.deltanet_state // size
        elif layer_type == "sliding_attention" and shape.sliding_window:
            total += per_token * min(tokens, shape.sliding_window)
        else:
            total += per_token * tokens
    return total
