"""Sums of products of activations, with tokens as rows."""

import torch

_STRIPE = 2048


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """total += leftᵀ right. 16-bit inputs multiply on tensor cores and add up in float32."""
    if left.dtype is torch.float32:
        total.addmm_(left.T, right)
    else:
        total.add_(torch.mm(left.T, right, out_dtype=torch.float32))


def add_to_hessian(upper: torch.Tensor, inputs: torch.Tensor) -> None:
    """Only the stripes on and above the diagonal, which saves nearly half of a wide one. See `mirrored`."""
    for start in range(0, inputs.shape[1], _STRIPE):
        add_product(upper[start : start + _STRIPE, start:], inputs[:, start : start + _STRIPE], inputs[:, start:])


def mirrored(upper: torch.Tensor) -> torch.Tensor:
    return upper.triu_().add_(upper.triu(1).mT)
