"""Packed tensors to float32. Every argument is laid out [..., outputs, inputs]."""

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def integers(packed, scales, bits):
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    codes = ((packed.unsqueeze(-1) >> shifts) & (2**bits - 1)).flatten(-2)
    return _scaled(codes.float() - 2 ** (bits - 1), scales)


def nvfp4(packed, scales, multiplier):
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
    return _scaled(_E2M1[codes.long()], scales) * multiplier


def _scaled(values, scales):
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales.float().unsqueeze(-1)).flatten(-2).contiguous()
