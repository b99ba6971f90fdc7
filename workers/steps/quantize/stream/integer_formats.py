"""Symmetric integers and their scales, in GPTQ's format and in compressed-tensors'."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

from app.core.plan.types import WeightFormat


@dataclass(frozen=True)
class IntegerFormat:
    name: WeightFormat
    bits: int

    def scale_dtype(self, model_dtype: torch.dtype) -> torch.dtype:
        return torch.float16 if self.name == "gptq" else model_dtype

    def pack(self, integers: torch.Tensor, scales: torch.Tensor) -> dict[str, torch.Tensor]:
        """A stack of equal modules, [stack, rows, columns], gives stacks of their tensors."""
        stack, rows, columns = integers.shape
        words = pack_to_int32(integers.flatten(0, 1), self.bits).unflatten(0, (stack, rows))
        if self.name != "gptq":
            return {
                "weight_packed": words,
                "weight_scale": scales,
                "weight_shape": torch.tensor([[rows, columns]] * stack),
            }
        groups = scales.shape[-1]
        # The first GPTQ format stores each zero point less one: 7 for 8, and 127 for 128.
        zeros = 0x77777777 if self.bits == 4 else 0x7F7F7F7F
        return {
            "qweight": words.mT,
            "scales": scales.mT,
            "qzeros": torch.full((stack, groups, rows * self.bits // 32), zeros, dtype=torch.int32),
            "g_idx": (torch.arange(columns, dtype=torch.int32) // (columns // groups)).expand(stack, -1),
        }

    def unpack(self, saved: Mapping[str, torch.Tensor], module: str, device: torch.device) -> torch.Tensor:
        """One module's weight, in float32."""
        if self.name == "gptq":
            words, scales = (saved[f"{module}.{part}"].to(device).T for part in ("qweight", "scales"))
        else:
            words, scales = (saved[f"{module}.{part}"].to(device) for part in ("weight_packed", "weight_scale"))
        shape = torch.Size((len(words), words.shape[1] * 32 // self.bits))
        return dequantize(unpack_from_int32(words.contiguous(), self.bits, shape), scales)


def dequantize(integers: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    groups: torch.Tensor = integers.unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales.float().unsqueeze(-1)).flatten(-2)
