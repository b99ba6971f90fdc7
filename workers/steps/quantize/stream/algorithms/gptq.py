"""GPTQ (arXiv 2210.17323): each column's rounding error is made up for in the columns that are rounded after it."""

import torch
from compressed_tensors.quantization import QuantizationArgs
from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight

from workers.steps.quantize.stream.codecs.codec import Codec, Grid
from workers.steps.quantize.stream.statistics import DAMPINGS, singular_hessian


def solve(
    weights: torch.Tensor, hessians: torch.Tensor, codec: Codec, grid: Grid, act_order: bool
) -> tuple[torch.Tensor, float]:
    """Weights that lie on the grid, and the damping that it took. Where the libraries give up, this damps more."""
    scheme = codec.scheme
    arguments = QuantizationArgs(
        num_bits=scheme.bits,
        type="int" if scheme.integer else "float",
        symmetric=scheme.symmetric,
        strategy="group",
        group_size=weights.shape[-1] // grid.steps.shape[-1],
        actorder="weight" if act_order else None,  # Groups keep their columns, so the result needs no g_idx.
    )
    zeros = torch.zeros_like(grid.steps) if grid.zeros is None else grid.zeros
    # llmcompressor 0.15 zeroes the weights of an input that calibration never saw. This leaves them to be rounded.
    hessians.diagonal(dim1=-2, dim2=-1).clamp_(min=torch.finfo(torch.float32).tiny)
    for damping in DAMPINGS:
        try:
            solved, _, failed = quantize_weight(
                weights.clone(), hessians.clone(), grid.steps, zeros, None, arguments, percdamp=damping
            )
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            continue
        if not failed.any() and solved.isfinite().all():
            return solved, damping
    raise singular_hessian()
