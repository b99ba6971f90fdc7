"""The tensor-parallel sizes at which vLLM can load a checkpoint."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from app.core.model.anatomy import QUANTIZABLE_ROLES, Linear, Role
from app.core.plan.draft import Draft
from app.core.plan.versions import is_older
from app.core.schemes import Method, Scheme

_LARGEST_SIZE = 64


@dataclass(frozen=True, order=True)
class _Rule:
    """Each GPU's share of this width must be a whole multiple."""

    projection: str
    width: int
    multiple: int
    by_key_value_heads: bool
    lifted_in_vllm: str = ""  # From this version on, the kernels pad the share instead.


class Splitter:
    """Says why a tensor-parallel size cannot be used."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._vision_heads = draft.dimensions.vision_heads if draft.contents.has_vision else 0
        rules = _rules(draft.source.candidates, None)
        for share in draft.shares:
            rules |= _rules(share.modules, share.method.treatment().scheme)
        self._rules = sorted(rules)

    def obstacle(self, size: int) -> str | None:
        if size == 1:
            return None
        if obstacle := self._heads_obstacle(size):
            return obstacle
        for rule in self._broken(self._in_force(self._rules), size):
            share = rule.width / self._ranks(rule, size)
            until = f", which vLLM needs before {rule.lifted_in_vllm}" if rule.lifted_in_vllm else ""
            return (
                f"each GPU's {share:g} of {rule.projection}'s width {rule.width} "
                f"is not a multiple of {rule.multiple}{until}"
            )
        return None

    def valid_sizes(self) -> list[int]:
        return [size for size in range(1, _LARGEST_SIZE + 1) if self.obstacle(size) is None]

    def padding_versions(self, size: int) -> set[str]:
        """The versions of vLLM whose padding a valid size relies on."""
        return set() if self.obstacle(size) else {rule.lifted_in_vllm for rule in self._broken(self._rules, size)}

    def changes_that_allow(self, size: int) -> dict[str, object]:
        """Values for the methods' fields, such as a smaller group size, with which the size would be valid."""
        if self._heads_obstacle(size):
            return {}
        changes: dict[str, object] = {}
        for share in self._draft.shares:
            if self._allows(share.method, share.modules, size):
                continue
            for name, value in share.method.finer_variants():
                if self._allows(share.method.model_copy(update={name: value}), share.modules, size):
                    changes[f"{share.field}.{name}"] = value
                    break
            else:
                return {}
        return changes

    def _heads_obstacle(self, size: int) -> str | None:
        for kind in dict.fromkeys(self._draft.dimensions.attention):
            if obstacle := kind.split_obstacle(size):
                return obstacle
        return f"{self._vision_heads} vision heads do not divide by {size}" if self._vision_heads % size else None

    def _allows(self, method: Method, modules: list[Linear], size: int) -> bool:
        return not any(self._broken(self._in_force(_rules(modules, method.treatment().scheme)), size))

    def _in_force(self, rules: Iterable[_Rule]) -> Iterator[_Rule]:
        """With no target, the newest vLLM is meant, and the plan's lowest version then allows for the padding."""
        target = self._draft.target_vllm
        return (rule for rule in rules if not rule.lifted_in_vllm or (target and is_older(target, rule.lifted_in_vllm)))

    def _broken(self, rules: Iterable[_Rule], size: int) -> Iterator[_Rule]:
        return (rule for rule in rules if size > 1 and rule.width % (self._ranks(rule, size) * rule.multiple))

    def _ranks(self, rule: _Rule, size: int) -> int:
        return min(size, self._draft.dimensions.heads.key_value) if rule.by_key_value_heads else size


def _rules(linears: list[Linear], scheme: Scheme | None) -> set[_Rule]:
    # Thousands of experts have the same few shapes.
    distinct = {(item.projection, item.rows, item.columns, item.role): item for item in linears}
    rules = set()
    for linear in distinct.values():
        if linear.role not in QUANTIZABLE_ROLES or linear.in_vllm.split == "replicated":
            continue
        side, experts = "columns" if linear.in_vllm.split == "row" else "rows", linear.role is Role.EXPERTS
        name, width, by_heads = linear.projection, getattr(linear, side), linear.in_vllm.by_key_value_heads
        rules.add(_Rule(name, width, getattr(scheme.split_multiples(experts), side) if scheme else 1, by_heads))
        if scheme:
            # A split must keep the alignment that the whole layer has. One that has none needs no tiles.
            tile = math.gcd(width, getattr(scheme.kernel_tile(experts), side))
            rules.add(_Rule(name, width, tile, by_heads, scheme.support(experts).pads_since_vllm or ""))
    return rules
