"""What the codecs of 4-bit floats (E2M1) share. Two codes fill a byte, the first in its low half."""

import torch
from compressed_tensors.compressors.nvfp4.helpers import quantize_and_pack_fp4, unpack_fp4_from_uint8
from compressed_tensors.quantization import FP4_E2M1_DATA

from workers.steps.quantize.stream.codecs.codec import Codec, Grid

LARGEST_CODE = 6.0


class Fp4Codec(Codec):
    def nearest(self, scaled: torch.Tensor) -> torch.Tensor:
        codes: torch.Tensor = FP4_E2M1_DATA.cast_to_fp4(scaled.clamp_(-LARGEST_CODE, LARGEST_CODE))
        return codes

    def to_bytes(self, weights: torch.Tensor, grid: Grid) -> torch.Tensor:
        flat, steps = weights.flatten(0, 1).contiguous(), grid.steps.flatten(0, 1).contiguous()
        packed: torch.Tensor = quantize_and_pack_fp4(flat, steps, group_size=self.scheme.group_size)
        return packed.view(*weights.shape[:2], -1)

    def from_bytes(self, packed: torch.Tensor) -> torch.Tensor:
        stack, rows, width = packed.shape
        codes: torch.Tensor = unpack_fp4_from_uint8(packed, stack * rows, 2 * width, torch.float32)
        return codes.view(stack, rows, -1)
