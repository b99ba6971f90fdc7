"""QEP (arXiv 2504.09629): weights are shifted to make up for the error that earlier layers put into their inputs."""

import torch

from app.core.model.anatomy import Linear
from workers.steps.quantize.stream.statistics import USUAL_DAMPING


def applies_to(linear: Linear) -> bool:
    """As in QEP's reference implementation, experts and `down_proj` are passed over: correcting them overfits."""
    return linear.expert is None and linear.projection != "down_proj"


def shifted(weight: torch.Tensor, hessian: torch.Tensor, drift: torch.Tensor, alpha: float) -> torch.Tensor:
    """W + alpha W (X - Xq)ᵀ Xq (H + λI)⁻¹, given H = XqᵀXq and drift = (X - Xq)ᵀ Xq."""
    damped = hessian.clone()
    damped.diagonal().add_(USUAL_DAMPING * hessian.diagonal().mean())
    return weight + alpha * torch.cholesky_solve((weight @ drift).T, torch.linalg.cholesky(damped)).T
