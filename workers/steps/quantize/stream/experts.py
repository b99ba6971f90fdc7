"""What a layer's experts see, computed from transformers' stacked weights."""

from typing import Any

import torch
from torch.nn.functional import linear

GATE_UP = ("gate_proj", "up_proj")
DOWN = ("down_proj",)


def routed_rows(choices: torch.Tensor, experts: int) -> tuple[torch.Tensor, ...]:
    """For each expert, the rows of the tokens that chose it. `choices` is [tokens, experts a token]."""
    flat = choices.flatten()
    return torch.split(flat.argsort(stable=True) // choices.shape[1], flat.bincount(minlength=experts).tolist())


def down_inputs(experts: Any, index: int, tokens: torch.Tensor) -> torch.Tensor:
    # Two products rather than one: halves of one result are strided, and the activation is not vectorized on those.
    gate, up = (linear(tokens, weight) for weight in experts.gate_up_proj[index].chunk(2))
    activated: torch.Tensor = experts.act_fn(gate)
    return activated.mul_(up)
