"""Kinds of attention: what each keeps for a request, and how tensor parallelism may split it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

_BLOCK = 64  # vLLM 0.35 hands out its cache in blocks of this many tokens.


def stated_count(config: Any, *keys: str) -> int:
    """The first of these settings that is a sane positive integer, or zero."""
    values = (config.get(key) for key in keys) if isinstance(config, Mapping) else ()
    return next((value for value in values if type(value) is int and 0 < value < 2**40), 0)


@dataclass(frozen=True)
class Heads:
    count: int
    key_value: int
    width: int


@dataclass(frozen=True)
class CacheLoad:
    """One request, as one GPU holds it."""

    tokens: int
    ranks: int = 1
    value_bytes: int = 2
    in_flight: int = 0  # vLLM may be working on this many tokens of it at once.


class Attention(ABC):
    module: ClassVar[str] = "self_attn"  # This is its name inside a decoder layer.
    keeps_keys: ClassVar[bool] = True  # It has a KV cache, and transformers returns its weights beside its output.
    # The import name and the distribution of the kernels without which transformers runs it slowly on a GPU.
    fast_kernels: ClassVar[tuple[str, str] | None] = None

    @classmethod
    @abstractmethod
    def of(cls, settings: Mapping[str, Any], heads: Heads) -> "Attention": ...

    @abstractmethod
    def cache_bytes(self, load: CacheLoad) -> int: ...

    @abstractmethod
    def split_obstacle(self, ranks: int) -> str | None:
        """Why its heads cannot be shared among so many GPUs."""

    @property
    def working_bytes(self) -> int:
        """What a token needs during calibration, beyond the inputs and outputs of the projections."""
        return 0


@dataclass(frozen=True)
class FullAttention(Attention):
    heads: Heads

    @classmethod
    def of(cls, settings: Mapping[str, Any], heads: Heads) -> "FullAttention":
        return FullAttention(heads)

    def cache_bytes(self, load: CacheLoad) -> int:
        keys_and_values = 2 * max(self.heads.key_value // load.ranks, 1) * self.heads.width
        return keys_and_values * load.value_bytes * math.ceil(self.tokens_held(load) / _BLOCK) * _BLOCK

    def tokens_held(self, load: CacheLoad) -> int:
        return load.tokens

    def split_obstacle(self, ranks: int) -> str | None:
        if self.heads.count % ranks:
            return f"{self.heads.count} attention heads do not divide by {ranks}"
        if self.heads.key_value % ranks and ranks % self.heads.key_value:
            return f"{self.heads.key_value} key-value heads can be neither split nor replicated {ranks} ways"
        return None


@dataclass(frozen=True)
class SlidingAttention(FullAttention):
    window: int

    @classmethod
    def of(cls, settings: Mapping[str, Any], heads: Heads) -> FullAttention:
        window = stated_count(settings, "sliding_window")
        return cls(heads, window) if window else FullAttention(heads)

    def tokens_held(self, load: CacheLoad) -> int:
        # The window cannot be moved past tokens that are in flight, and it seldom starts where a block does.
        return min(load.tokens, self.window - 1 + load.in_flight) + _BLOCK


@dataclass(frozen=True)
class DeltaNet(Attention):
    """Gated DeltaNet keeps a float32 state of a fixed size instead of keys and values."""

    key_heads: int
    value_heads: int
    state_values: int

    module = "linear_attn"
    keeps_keys = False
    fast_kernels = ("fla", "flash-linear-attention")
    gates: ClassVar[tuple[str, ...]] = ("in_proj_a", "in_proj_b", "in_proj_ba")

    @classmethod
    def of(cls, settings: Mapping[str, Any], heads: Heads) -> Self:
        key_heads, value_heads, key_width, value_width = (
            stated_count(settings, f"linear_{name}")
            for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        )
        return cls(key_heads, value_heads, value_heads * key_width * value_width)

    def cache_bytes(self, load: CacheLoad) -> int:
        return 4 * self.state_values // load.ranks

    def split_obstacle(self, ranks: int) -> str | None:
        counts = {"key": self.key_heads, "value": self.value_heads}
        uneven = (f"{count} DeltaNet {kind} heads" for kind, count in counts.items() if count % ranks)
        return next((f"{heads} do not divide by {ranks}" for heads in uneven), None)

    @property
    def working_bytes(self) -> int:
        return self.state_values // 2
