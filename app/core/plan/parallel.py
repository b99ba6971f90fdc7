"""Tensor-parallel sizes that vLLM can load, and the cards that the result needs."""

import math

from app.core.model.anatomy import QUANTIZABLE_ROLES, Role
from app.core.model.dimensions import Dimensions
from app.core.model.families import ROW_PARALLEL
from app.core.plan.draft import Draft
from app.core.plan.sizes import GIB
from app.core.plan.types import CardFit, Serving
from app.core.serving.builder import memory_share
from app.core.spec import Gptq

_LARGEST_SIZE = 64
_COMMON_CARDS_GIB = (12, 16, 24, 32, 48, 80, 141)
_MEMORY_SHARE = 0.9  # vLLM's usual `--gpu-memory-utilization`.
_ENGINE_BYTES = 3 * GIB // 2  # Context, activations and CUDA graphs, on each card.
# Marlin's tiles. The kernels for NVFP4, and for experts, take inputs in 64s.
_OUTPUT_TILE, _INPUT_TILE, _NARROW_INPUT_TILE = 64, 128, 64


class Splitter:
    """Says why a tensor-parallel size cannot be used."""

    def __init__(self, draft: Draft) -> None:
        self._dimensions = draft.dimensions
        self._vision_heads = draft.dimensions.vision_heads if draft.contents.has_vision else 0
        quantized = {linear.name for linear in draft.quantized}
        self._widths: set[tuple[str, int, int]] = set()
        for linear in draft.source.linears:
            if linear.role not in QUANTIZABLE_ROLES:
                continue
            wide = isinstance(draft.method, Gptq) and linear.role is not Role.EXPERTS
            input_tile = _INPUT_TILE if wide else _NARROW_INPUT_TILE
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
    serve = draft.spec.serve
    asked, share = serve.gpu_memory_gib, memory_share(serve) or _MEMORY_SHARE

    def needed(size: int) -> int:
        if serve.kv_cache_memory_bytes:  # Then vLLM does not size anything by the share.
            return weight_bytes // size + serve.kv_cache_memory_bytes + _ENGINE_BYTES
        return bytes_per_card(draft, weight_bytes, size, share)

    fits = []
    for memory in sorted({*_COMMON_CARDS_GIB, *([asked] if asked else [])}):
        enough = (size for size in sizes if needed(size) <= memory * GIB)
        fits.append(CardFit(memory_gib=memory, cards=next(enough, None)))
    cache = kv_cache_bytes(draft.dimensions, draft.max_model_len, 1)
    return Serving(max_model_len=draft.max_model_len, kv_cache_bytes=cache, cards=fits)


def bytes_per_card(draft: Draft, weight_bytes: int, size: int, share: float = _MEMORY_SHARE) -> int:
    """The card that one rank needs for the weights and one sequence of full length."""
    used = weight_bytes // size + kv_cache_bytes(draft.dimensions, draft.max_model_len, size) + _ENGINE_BYTES
    return int(used / share)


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
