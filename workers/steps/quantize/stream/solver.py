"""GPTQ's arithmetic on stacks of weights, [stack, rows, columns], with one Hessian for each."""

import torch
from compressed_tensors.quantization import QuantizationArgs
from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight

from app.core.errors import QuantkilnError
from app.core.model.quantization_config import compression_scheme
from app.core.plan.draft import group_size_of
from app.core.spec import Gptq

DAMPINGS = (0.01, 0.1, 1.0)  # Of the mean of the Hessian's diagonal. The first is the usual one.
_SHRINKS = [1 - 0.03 * step for step in range(1, 11)]


def qep_shift(weight: torch.Tensor, hessian: torch.Tensor, drift: torch.Tensor, alpha: float) -> torch.Tensor:
    """W + alpha W (X - Xq)ᵀ Xq (H + λI)⁻¹ (arXiv 2504.09629), given H = XqᵀXq and drift = (X - Xq)ᵀ Xq."""
    damped = hessian.clone()
    damped.diagonal().add_(DAMPINGS[0] * hessian.diagonal().mean())
    return weight + alpha * torch.cholesky_solve((weight @ drift).T, torch.linalg.cholesky(damped)).T


def choose_scales(weights: torch.Tensor, hessians: torch.Tensor, method: Gptq, stored_as: torch.dtype) -> torch.Tensor:
    """Scales that `stored_as` holds exactly. The search weighs each input's error by its energy."""
    groups: torch.Tensor = weights.unflatten(-1, (-1, group_size_of(method)))
    limit = 2 ** (method.bits - 1)
    full_range = groups.abs().amax(-1, keepdim=True) / (limit - 0.5)

    def storable(scales: torch.Tensor) -> torch.Tensor:
        return scales.clamp(min=2**-24).to(stored_as).float()  # The least float16; an all-zero group must still divide.

    best = storable(full_range)
    if not method.scale_search:
        return best.squeeze(-1)
    energy = hessians.diagonal(dim1=-2, dim2=-1)
    energy = (energy + DAMPINGS[0] * energy.mean(-1, keepdim=True)).unflatten(-1, (1, *groups.shape[-2:]))

    def error(scales: torch.Tensor) -> torch.Tensor:
        rounded = (groups / scales).round_().clamp_(-limit, limit - 1)
        return rounded.mul_(scales).sub_(groups).square_().mul_(energy).sum(-1, keepdim=True)

    least = error(best)
    for shrink in _SHRINKS:
        candidate = storable(full_range * shrink)
        candidate_error = error(candidate)
        best, least = torch.where(candidate_error < least, candidate, best), torch.minimum(candidate_error, least)
    return best.squeeze(-1)


def solve(
    weights: torch.Tensor, hessians: torch.Tensor, scales: torch.Tensor, method: Gptq
) -> tuple[torch.Tensor, float]:
    """The integers, and the damping that it took. Where the libraries round to nearest, this damps more."""
    order = "weight" if method.act_order else None  # Groups keep their columns, so the result needs no g_idx.
    arguments = QuantizationArgs(**compression_scheme(method)["weights"], actorder=order)
    # llmcompressor 0.15 zeroes the weights of an input that calibration never saw. This leaves them to be rounded.
    hessians.diagonal(dim1=-2, dim2=-1).clamp_(min=torch.finfo(torch.float32).tiny)
    for damping in DAMPINGS:
        try:
            solved, _, failed = quantize_weight(
                weights.clone(), hessians.clone(), scales, torch.zeros_like(scales), None, arguments, percdamp=damping
            )
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            continue
        if not failed.any() and solved.isfinite().all():
            integers = (solved.unflatten(-1, (scales.shape[-1], -1)) / scales.unsqueeze(-1)).round_()
            return integers.flatten(-2).to(torch.int8), damping
    hint = "The model's weights or activations are probably not finite. Check that the source generates text."
    raise QuantkilnError("hessian_singular", "A Hessian could not be inverted, however much it was damped.", hint)
