"""Scale search: each group takes the candidate grid on which its inputs would see the least error."""

import torch

from workers.steps.quantize.stream.codecs.codec import Codec, Grid
from workers.steps.quantize.stream.statistics import USUAL_DAMPING


def best_grid(weights: torch.Tensor, hessians: torch.Tensor, codec: Codec) -> Grid:
    energy = hessians.diagonal(dim1=-2, dim2=-1)
    energy = (energy + USUAL_DAMPING * energy.mean(-1, keepdim=True)).unsqueeze(1)

    def error(grid: Grid) -> torch.Tensor:
        return grid.grouped(codec.rounded(weights, grid).sub_(weights).square_().mul_(energy)).sum(-1)

    candidates = codec.candidates(weights)
    best = next(candidates)
    least = error(best)
    for candidate in candidates:
        found = error(candidate)
        best, least = best.replaced_where(found < least, candidate), torch.minimum(found, least)
    return best
