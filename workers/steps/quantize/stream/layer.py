"""One decoder layer, with its weights on the device."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from app.core.families.attention import Attention
from app.core.model.anatomy import Linear
from workers.steps.quantize.stream.stacks import Layout, Stack

_EXPERT_SLOTS = {"gate_proj": 0, "up_proj": 1}


@dataclass(frozen=True)
class Layer:
    index: int
    module: Any
    arguments: dict[str, Any]  # The model passes these to it beside the hidden states.
    attention: Attention | None
    prefix: str  # The source's names for its tensors begin with this.
    targets: list[Linear]

    def path(self, linear: Linear) -> str:
        """The submodule that holds a projection. All experts are in one."""
        return (linear.name if linear.expert is None else linear.fused_name).removeprefix(self.prefix)

    def holder(self, linear: Linear) -> Any:
        return self.module.get_submodule(self.path(linear))

    def weight(self, linear: Linear) -> torch.Tensor:
        holder = self.holder(linear)
        if linear.expert is not None:
            return expert_rows(getattr(holder, expert_stack_name(linear)), linear)
        weight: torch.Tensor = holder.weight
        return weight

    @contextmanager
    def stacked(self, layout: Layout) -> Iterator[Stack]:
        """Changes to the stack's weights reach the layer."""
        first = layout[0][0]
        if first.expert is not None:
            yield Stack(layout, getattr(self.holder(first), expert_stack_name(first)))
            return
        stack = Stack(layout, torch.cat([self.weight(linear) for linear in layout[0]])[None])
        yield stack
        for [linear], rows in stack.members():
            self.weight(linear).copy_(stack.weights[0, rows])

    def twin(self) -> "Layer":
        """A copy that keeps today's weights."""
        configs = {id(part.config): part.config for part in self.module.modules() if hasattr(part, "config")}
        module = copy.deepcopy(self.module, configs)
        return Layer(self.index, module, self.arguments, self.attention, self.prefix, self.targets)


def expert_stack_name(linear: Linear) -> str:
    """The 3-D parameter in which transformers keeps this projection of every expert."""
    return "gate_up_proj" if linear.projection in _EXPERT_SLOTS else "down_proj"


def expert_rows(stack: torch.Tensor, linear: Linear) -> torch.Tensor:
    start = _EXPERT_SLOTS.get(linear.projection, 0) * linear.rows
    return stack[linear.expert, start : start + linear.rows]
