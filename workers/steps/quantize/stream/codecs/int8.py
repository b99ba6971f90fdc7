"""Symmetric INT8 weights, one byte each, with float32 scales."""

from collections.abc import Iterator

import torch

from workers.steps.quantize.stream.codecs.codec import LEAST_STEP, Codec, Grid, Parts

_LIMIT = 128


class Int8Codec(Codec):
    def candidates(self, weights: torch.Tensor) -> Iterator[Grid]:
        yield Grid((self.peaks(weights).float() / (_LIMIT - 1)).clamp_(min=LEAST_STEP))

    def nearest(self, scaled: torch.Tensor) -> torch.Tensor:
        return scaled.round_().clamp_(-_LIMIT, _LIMIT - 1)

    def pack(self, weights: torch.Tensor, grid: Grid) -> Parts:
        return {"weight": self.codes(weights, grid).to(torch.int8), "weight_scale": grid.steps}

    def unpack(self, parts: Parts) -> torch.Tensor:
        return Grid(parts["weight_scale"]).values(parts["weight"])


CODEC = Int8Codec
