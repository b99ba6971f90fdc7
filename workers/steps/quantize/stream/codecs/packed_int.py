"""Integers packed into 32-bit words, as compressed-tensors stores them."""

from collections.abc import Iterator

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

from workers.steps.quantize.stream.codecs.codec import LEAST_STEP, Codec, Grid, Parts

_SHRINKS = [1 - 0.03 * step for step in range(11)]


class PackedIntCodec(Codec):
    @property
    def limit(self) -> int:
        """Codes run from -limit to limit - 1."""
        return 1 << self.scheme.bits - 1

    @property
    def scale_dtype(self) -> torch.dtype:
        return self.model_dtype

    def candidates(self, weights: torch.Tensor) -> Iterator[Grid]:
        if self.scheme.symmetric:
            full_range = self.peaks(weights).float() / (self.limit - 0.5)
            return (Grid(self._storable(full_range * shrink)) for shrink in _SHRINKS)
        lowest, highest = (bound.float() for bound in self.groups_of(weights).aminmax(dim=-1))
        return (self._spanning(lowest.clamp(max=0) * shrink, highest.clamp(min=0) * shrink) for shrink in _SHRINKS)

    def nearest(self, scaled: torch.Tensor) -> torch.Tensor:
        return scaled.round_().clamp_(-self.limit, self.limit - 1)

    def pack(self, weights: torch.Tensor, grid: Grid) -> Parts:
        stack, rows, columns = weights.shape
        zeros = {} if grid.zeros is None else {"weight_zero_point": self.to_words(grid.zeros.mT).mT}
        return zeros | {
            "weight_packed": self.to_words(self.codes(weights, grid)),
            "weight_scale": grid.steps.to(self.scale_dtype),
            "weight_shape": torch.tensor([[rows, columns]] * stack),
        }

    def unpack(self, parts: Parts) -> torch.Tensor:
        zeros = None if self.scheme.symmetric else self.from_words(parts["weight_zero_point"].mT).mT.float()
        return Grid(parts["weight_scale"].float(), zeros).values(self.from_words(parts["weight_packed"]))

    def to_words(self, codes: torch.Tensor) -> torch.Tensor:
        """Pack along the last axis."""
        words: torch.Tensor = pack_to_int32(codes.to(torch.int8).flatten(0, 1), self.scheme.bits)
        return words.reshape(*codes.shape[:2], -1)

    def from_words(self, words: torch.Tensor) -> torch.Tensor:
        flat = words.flatten(0, 1).contiguous()
        shape = torch.Size((len(flat), flat.shape[1] * 32 // self.scheme.bits))
        codes: torch.Tensor = unpack_from_int32(flat, self.scheme.bits, shape)
        return codes.reshape(*words.shape[:2], -1)

    def _spanning(self, lowest: torch.Tensor, highest: torch.Tensor) -> Grid:
        steps = self._storable((highest - lowest) / (2 * self.limit - 1))
        return Grid(steps, self.nearest(-self.limit - lowest / steps))

    def _storable(self, steps: torch.Tensor) -> torch.Tensor:
        return steps.clamp(min=LEAST_STEP).to(self.scale_dtype).float()


CODEC = PackedIntCodec
