"""FP8 (E4M3) weights with float32 scales. This needs only torch, so a build without calibration starts quickly."""

from collections.abc import Iterator

import torch

from workers.steps.quantize.stream.codecs.codec import LEAST_STEP, Codec, Grid, Parts

LARGEST_CODE = 448.0


class Fp8Codec(Codec):
    def candidates(self, weights: torch.Tensor) -> Iterator[Grid]:
        peaks: torch.Tensor = self.peaks(weights).unflatten(1, (-1, self._height)).amax(2)
        yield self._grid((peaks.float() / LARGEST_CODE).clamp_(min=LEAST_STEP))

    def nearest(self, scaled: torch.Tensor) -> torch.Tensor:
        # torch turns what overflows into NaN, so the values are clamped first.
        return scaled.clamp_(-LARGEST_CODE, LARGEST_CODE).to(torch.float8_e4m3fn)

    def pack(self, weights: torch.Tensor, grid: Grid) -> Parts:
        return {"weight": self.codes(weights, grid), "weight_scale": grid.steps[:, :: self._height]}

    def unpack(self, parts: Parts) -> torch.Tensor:
        return self._grid(parts["weight_scale"]).values(parts["weight"])

    @property
    def _height(self) -> int:
        return self.scheme.group_rows or 1

    def _grid(self, scales: torch.Tensor) -> Grid:
        return Grid(scales.repeat_interleave(self._height, dim=1))


CODEC = Fp8Codec
