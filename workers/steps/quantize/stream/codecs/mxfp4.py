"""MXFP4. Each scale is a power of two, stored as its exponent plus 127."""

from collections.abc import Iterator

import torch

from workers.steps.quantize.stream.codecs.codec import LEAST_STEP, Grid, Parts
from workers.steps.quantize.stream.codecs.fp4 import Fp4Codec

_BIAS = 127
# The largest code is 6. Clipping a peak of up to 7 costs less than doubling the step for its whole group.
_LARGEST_PEAK = 7


class Mxfp4Codec(Fp4Codec):
    def candidates(self, weights: torch.Tensor) -> Iterator[Grid]:
        exponents = (self.peaks(weights).float() / _LARGEST_PEAK).clamp_(min=LEAST_STEP).log2_().ceil_()
        return (Grid((exponents + change).exp2_()) for change in (0, -1, 1))

    def pack(self, weights: torch.Tensor, grid: Grid) -> Parts:
        exponents = grid.steps.log2().round_().add_(_BIAS)
        return {"weight_packed": self.to_bytes(weights, grid), "weight_scale": exponents.to(torch.uint8)}

    def unpack(self, parts: Parts) -> torch.Tensor:
        steps = (parts["weight_scale"].float() - _BIAS).exp2_()
        return Grid(steps).values(self.from_bytes(parts["weight_packed"]))


CODEC = Mxfp4Codec
