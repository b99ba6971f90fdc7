"""Factors that move an input's outliers into the weights that read it, one factor for each channel."""

import torch

from workers.steps.quantize.stream.codecs.codec import Codec

# A channel that was quiet during calibration must not be amplified without bound when it wakes up.
_FACTOR_RANGE = (1 / 16, 256)
_AWQ_EXPONENTS = [step / 20 for step in range(20)]
_TINY = 1e-8


def smoothquant_factors(input_peaks: torch.Tensor, weights: torch.Tensor, strength: float) -> torch.Tensor:
    """SmoothQuant (arXiv 2211.10438) evens out the largest input and the largest weight of each channel."""
    weight_peaks = weights.abs().amax(0).float()
    return _centred(input_peaks.clamp(min=_TINY) ** strength / weight_peaks.clamp(min=_TINY) ** (1 - strength))


def awq_factors(hessian: torch.Tensor, weights: torch.Tensor, codec: Codec) -> torch.Tensor:
    """AWQ tries powers of each channel's size, and keeps the one that leaves the least error in the outputs.

    The Hessian gives that error exactly, so no candidate has to be run on the samples.
    """
    sizes, weights = hessian.diagonal().sqrt().clamp(min=_TINY), weights.float()
    candidates = torch.stack([_centred(sizes**exponent) for exponent in _AWQ_EXPONENTS])
    errors = []
    for factors in candidates:
        scaled = (weights * factors)[None]
        difference = codec.rounded(scaled, codec.usual_grid(scaled))[0].div_(factors).sub_(weights)
        errors.append((difference @ hessian).mul_(difference).sum())
    return candidates[torch.stack(errors).argmin()]


def _centred(factors: torch.Tensor) -> torch.Tensor:
    """Only the ratios matter, so the median channel is left as it is."""
    return (factors / factors.median()).clamp_(*_FACTOR_RANGE)
