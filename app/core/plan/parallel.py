"""Tensor-parallel sizes that vLLM can load, and the GPUs that the result needs."""

import math

from app.core.families.attention import CacheLoad
from app.core.model.anatomy import QUANTIZABLE_ROLES, Role
from app.core.model.dimensions import Dimensions
from app.core.plan.draft import Draft
from app.core.plan.sizes import GIB
from app.core.plan.types import CardFit, Serving

_LARGEST_SIZE = 64
_COMMON_GPUS_GIB = (12, 16, 24, 32, 48, 80, 141)
_MEMORY_SHARE = 0.9  # vLLM's usual `--gpu-memory-utilization`.
_ENGINE_BYTES = 3 * GIB // 2  # Context, activations and CUDA graphs, on each GPU.


class Splitter:
    """Says why a tensor-parallel size cannot be used."""

    def __init__(self, draft: Draft) -> None:
        self._dimensions = draft.dimensions
        self._vision_heads = draft.dimensions.vision_heads if draft.contents.has_vision else 0
        self._widths: set[tuple[str, int, int, bool]] = set()
        for linear in draft.source.linears:
            if linear.role not in QUANTIZABLE_ROLES or linear.in_vllm.split == "replicated":
                continue
            by_input = linear.in_vllm.split == "row"
            width, multiple = linear.columns if by_input else linear.rows, 1
            if treatment := draft.contents.treatments.get(linear.name):
                tile = treatment.scheme.kernel_tile(linear.role is Role.EXPERTS)
                # A split must keep the alignment that the whole layer has. One that has none needs no tiles.
                multiple = math.gcd(width, tile.columns if by_input else tile.rows)
                if by_input:
                    multiple = math.lcm(multiple, treatment.scheme.group_size or 1)
            self._widths.add((linear.projection, width, multiple, linear.in_vllm.by_key_value_heads))

    def obstacle(self, size: int) -> str | None:
        if size == 1:
            return None
        for kind in dict.fromkeys(self._dimensions.attention):
            if obstacle := kind.split_obstacle(size):
                return obstacle
        if self._vision_heads % size:
            return f"{self._vision_heads} vision heads do not divide by {size}"
        for projection, width, multiple, by_heads in sorted(self._widths):
            ranks = min(size, self._dimensions.heads.key_value) if by_heads else size
            if width % (ranks * multiple):
                return f"each GPU's {width / ranks:g} of {projection}'s width {width} is not a multiple of {multiple}"
        return None

    def valid_sizes(self) -> list[int]:
        return [size for size in range(1, _LARGEST_SIZE + 1) if self.obstacle(size) is None]


def plan_serving(draft: Draft, weight_bytes: int, sizes: list[int]) -> Serving:
    serve = draft.spec.serve
    asked, share = serve.gpu_memory_gib, serve.memory_share or _MEMORY_SHARE

    def needed(size: int) -> int:
        if serve.kv_cache_memory_bytes:  # Then vLLM does not size anything by the share.
            return weight_bytes // size + serve.kv_cache_memory_bytes + _ENGINE_BYTES
        return bytes_per_gpu(draft, weight_bytes, size, share)

    fits = []
    for memory in sorted({*_COMMON_GPUS_GIB, *([asked] if asked else [])}):
        enough = (size for size in sizes if needed(size) <= memory * GIB)
        fits.append(CardFit(memory_gib=memory, cards=next(enough, None)))
    cache = kv_cache_bytes(draft.dimensions, draft.max_model_len, 1)
    return Serving(max_model_len=draft.max_model_len, kv_cache_bytes=cache, cards=fits)


def bytes_per_gpu(draft: Draft, weight_bytes: int, size: int, share: float = _MEMORY_SHARE) -> int:
    """The GPU that one rank needs for the weights and one sequence of full length."""
    used = weight_bytes // size + kv_cache_bytes(draft.dimensions, draft.max_model_len, size) + _ENGINE_BYTES
    return int(used / share)


def kv_cache_bytes(shape: Dimensions, tokens: int, size: int) -> int:
    return sum(kind.cache_bytes(CacheLoad(tokens, size)) for kind in shape.attention)
