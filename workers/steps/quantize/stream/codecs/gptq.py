"""Symmetric integers in the GPTQ layout, which is the packed one transposed."""

import torch

from workers.steps.quantize.stream.codecs.codec import Grid, Parts
from workers.steps.quantize.stream.codecs.packed_int import PackedIntCodec

# The format's first version stores each zero point less one: 7 for 8, and 127 for 128.
_ZERO_WORDS = {4: 0x77777777, 8: 0x7F7F7F7F}


class GptqCodec(PackedIntCodec):
    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float16

    def pack(self, weights: torch.Tensor, grid: Grid) -> Parts:
        (stack, rows, columns), groups, bits = weights.shape, grid.steps.shape[-1], self.scheme.bits
        packed = super().pack(weights, grid)
        return {
            "qweight": packed["weight_packed"].mT,
            "scales": packed["weight_scale"].mT,
            "qzeros": torch.full((stack, groups, rows * bits // 32), _ZERO_WORDS[bits], dtype=torch.int32),
            "g_idx": (torch.arange(columns, dtype=torch.int32) // (columns // groups)).expand(stack, -1),
        }

    def unpack(self, parts: Parts) -> torch.Tensor:
        return super().unpack({"weight_packed": parts["qweight"].mT, "weight_scale": parts["scales"].mT})


CODEC = GptqCodec
