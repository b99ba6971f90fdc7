"""Packed tensors to float32. Every argument is laid out [..., outputs, inputs]."""

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def integers(packed, scales, bits, zero_points=None):
    codes = _fields(packed, bits)
    if zero_points is None:
        return _scaled(codes - 2 ** (bits - 1), scales)
    # Zero points are packed along the outputs, and carry the same offset as the codes.
    zeros = _fields(zero_points.mT, bits).mT
    return _scaled(codes - zeros.repeat_interleave(codes.shape[-1] // zeros.shape[-1], dim=-1), scales)


def eight_bit(values, scales, block_rows=1):
    """FP8 or INT8, with a scale for each row or for each block."""
    return _scaled(values.float(), scales.repeat_interleave(block_rows, dim=-2)[..., : values.shape[-2], :])


def nvfp4(packed, scales, multiplier):
    return _scaled(_fp4(packed), scales) * multiplier


def mxfp4(packed, exponents):
    return _scaled(_fp4(packed), torch.exp2(exponents.float() - 127))


def _fields(packed, bits):
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    return ((packed.unsqueeze(-1) >> shifts) & (2**bits - 1)).flatten(-2).float()


def _fp4(packed):
    return _E2M1[torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2).long()]


def _scaled(values, scales):
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales.float().unsqueeze(-1)).flatten(-2).contiguous()
