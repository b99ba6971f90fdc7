"""QEP (arXiv 2504.09629): weights are shifted to make up for the error that earlier layers put into their inputs."""

import torch

from app.core.model.anatomy import Linear
from workers.steps.quantize.stream.statistics import DAMPINGS, singular_hessian


def applies_to(linear: Linear) -> bool:
    """As in QEP's reference implementation, experts and `down_proj` are passed over: correcting them overfits."""
    return linear.expert is None and linear.projection != "down_proj"


def shifted(
    weight: torch.Tensor, hessian: torch.Tensor, drift: torch.Tensor, alpha: float
) -> tuple[torch.Tensor, float]:
    """W + alpha W (X - Xq)ᵀ Xq (H + λI)⁻¹, given H = XqᵀXq and drift = (X - Xq)ᵀ Xq, and the damping that it took."""
    for damping in DAMPINGS:
        damped = hessian.clone()
        # Inputs that are all zero have no drift either, so any positive diagonal leaves the weights as they are.
        damped.diagonal().add_((damping * hessian.diagonal().mean()).clamp(min=torch.finfo(torch.float32).tiny))
        factor, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            return weight + alpha * torch.cholesky_solve((weight @ drift).T, factor).T, damping
    raise singular_hessian()
