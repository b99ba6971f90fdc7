"""What calibration learns about a module's inputs: sums of products, and ranges. Tokens are rows."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import linear

from app.core.errors import QuantkilnError
from app.core.schemes.scheme import ceil_div

USUAL_DAMPING = 0.01  # This share of the mean of a Hessian's diagonal is added to the diagonal.
DAMPINGS = (USUAL_DAMPING, 0.1, 1.0)  # These are tried in turn on a Hessian that cannot be inverted.
_STRIPE = 2048


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """total += leftᵀ right. 16-bit inputs multiply on tensor cores and add up in float32."""
    if left.dtype is torch.float32:
        total.addmm_(left.T, right)
    else:
        total.add_(torch.mm(left.T, right, out_dtype=torch.float32))


def add_to_hessian(upper: torch.Tensor, inputs: torch.Tensor) -> None:
    """Add only the stripes on and above the diagonal, which saves nearly half of a wide one. See `mirrored`."""
    for start in range(0, inputs.shape[1], _STRIPE):
        add_product(upper[start : start + _STRIPE, start:], inputs[:, start : start + _STRIPE], inputs[:, start:])


def mirrored(upper: torch.Tensor) -> torch.Tensor:
    return upper.triu_().add_(upper.triu(1).mT)


def singular_hessian() -> QuantkilnError:
    hint = "The model's weights or activations are probably not finite. Check that the source generates text."
    return QuantkilnError("hessian_singular", "A Hessian could not be inverted, however much it was damped.", hint)


def largest_magnitude(values: torch.Tensor) -> torch.Tensor:
    lowest, highest = values.aminmax()
    return torch.maximum(lowest.abs(), highest.abs())


def routed_rows(choices: torch.Tensor, experts: int) -> tuple[torch.Tensor, ...]:
    """For each expert, the rows of the tokens that chose it. `choices` is [tokens, experts a token]."""
    flat = choices.flatten()
    return torch.split(flat.argsort(stable=True) // choices.shape[1], flat.bincount(minlength=experts).tolist())


def down_inputs(experts: Any, index: int, tokens: torch.Tensor) -> torch.Tensor:
    # These are two products because halves of one result are strided, and the activation is not vectorized on those.
    gate, up = (linear(tokens, weight) for weight in experts.gate_up_proj[index].chunk(2))
    activated: torch.Tensor = experts.act_fn(gate)
    return activated.mul_(up)


def expert_samples(experts: Any, tokens: torch.Tensor, choices: torch.Tensor, batches: int) -> Iterator[torch.Tensor]:
    """For each expert, a batch's tokens that chose it, and a sample that all experts share so that none can starve."""
    count, width, inner = experts.down_proj.shape
    common = min(ceil_div(2 * max(width, inner), batches), len(tokens))
    everyone = torch.linspace(0, len(tokens) - 1, common, device=tokens.device).long()
    return (tokens[torch.cat((rows, everyone))] for rows in routed_rows(choices, count))


def expert_ranges(experts: Any, all_experts: bool, tokens: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
    """[2, experts]: the largest input to gate and up, and to down. It is zero where an expert saw nothing."""
    count = len(experts.down_proj)
    if all_experts:
        down = torch.stack([largest_magnitude(down_inputs(experts, index, tokens)) for index in range(count)])
        return torch.stack((largest_magnitude(tokens).expand(count), down))
    ranges = tokens.new_zeros(2, count)
    for index, rows in enumerate(routed_rows(choices, count)):
        if len(rows):
            ranges[0, index] = largest_magnitude(tokens[rows])
            ranges[1, index] = largest_magnitude(down_inputs(experts, index, tokens[rows]))
    return ranges
