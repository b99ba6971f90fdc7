"""The memory that serving takes, and how many GPUs of each size hold it."""

import math
from collections import Counter

from app.core.families.attention import CacheLoad
from app.core.plan.draft import Draft
from app.core.plan.sizes import GIB
from app.core.plan.types import CardFit, Serving

_COMMON_GPUS_GIB = (12, 16, 24, 32, 48, 80, 141)
_MEMORY_SHARE = 0.9  # This is vLLM's usual `--gpu-memory-utilization`.
_ENGINE_BYTES = 3 * GIB // 2  # Each GPU also holds a context, activations and CUDA graphs.
# From so many GiB on, vLLM 0.35 has this many tokens in flight: two batches of its default size.
_IN_FLIGHT = {0: 4096, 70: 16_384, 160: 32_768}


def plan_serving(draft: Draft, weight_bytes: int, sizes: list[int]) -> Serving:
    serve = draft.spec.serve
    asked, share = serve.memory_gib, serve.memory_share or _MEMORY_SHARE

    def needed(size: int, memory_gib: float) -> float:
        if serve.kv_cache_memory_bytes:  # Then vLLM does not size anything by the share.
            return weight_bytes // size + serve.kv_cache_memory_bytes + _ENGINE_BYTES
        return (weight_bytes // size + kv_cache_bytes(draft, size, memory_gib) + _ENGINE_BYTES) / share

    fits = []
    for memory in sorted({*_COMMON_GPUS_GIB, *([asked] if asked else [])}):
        enough = (size for size in sizes if needed(size, memory) <= memory * GIB)
        fits.append(CardFit(memory_gib=memory, cards=next(enough, None)))
    return Serving(max_model_len=draft.max_model_len, kv_cache_bytes=kv_cache_bytes(draft, 1, asked), cards=fits)


def least_serving_bytes(draft: Draft, weight_bytes: int) -> int:
    """The smallest single GPU that holds the weights and one sequence of full length."""
    return int((weight_bytes + kv_cache_bytes(draft, 1, None) + _ENGINE_BYTES) / _MEMORY_SHARE)


def kv_cache_bytes(draft: Draft, ranks: int, memory_gib: float | None) -> int:
    """What one sequence of full length takes on each GPU. A GPU of unknown size is taken to be a small one."""
    in_flight = max(tokens for least, tokens in _IN_FLIGHT.items() if (memory_gib or 0) >= least)
    load = CacheLoad(draft.max_model_len, ranks, 1 if draft.spec.kv_cache else 2, in_flight)
    layers = Counter(draft.dimensions.attention)
    if not layers:
        return 0
    # vLLM allots its cache to groups with equal numbers of layers, and pads each kind's last group.
    fewest, most = min(layers.values()), max(layers.values())
    group = most if most < 1.5 * fewest else fewest
    return sum(math.ceil(count / group) * group * kind.cache_bytes(load) for kind, count in layers.items())
