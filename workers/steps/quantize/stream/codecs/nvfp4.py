"""NVFP4. The scales come from compressed-tensors' own arithmetic, so plain rounding gives llm-compressor's bytes."""

from collections.abc import Iterator

import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.utils import calculate_qparams

from workers.steps.quantize.stream.codecs.codec import Grid, Parts
from workers.steps.quantize.stream.codecs.fp4 import LARGEST_CODE, Fp4Codec

_LARGEST_SCALE = 448.0


class Nvfp4Codec(Fp4Codec):
    def candidates(self, weights: torch.Tensor) -> Iterator[Grid]:
        peaks = self.peaks(weights).to(self.model_dtype)
        global_scales = self._global_scales(peaks.amax((1, 2), keepdim=True))
        scales, _ = calculate_qparams(-peaks, peaks, QuantizationArgs(**self.scheme.weight_arguments()), global_scales)
        yield Grid(scales / global_scales, global_scales=global_scales)

    def pack(self, weights: torch.Tensor, grid: Grid) -> Parts:
        assert grid.global_scales is not None
        return {
            "weight_packed": self.to_bytes(weights, grid),
            "weight_scale": (grid.steps * grid.global_scales).clamp_(max=_LARGEST_SCALE).to(torch.float8_e4m3fn),
            "weight_global_scale": grid.global_scales[:, 0],
        }

    def unpack(self, parts: Parts) -> torch.Tensor:
        steps = parts["weight_scale"].float() / parts["weight_global_scale"].unsqueeze(-1)
        return Grid(steps).values(self.from_bytes(parts["weight_packed"]))

    def pack_input_ranges(self, ranges: torch.Tensor) -> Parts:
        return {"input_global_scale": self._global_scales(ranges.to(self.model_dtype)).unsqueeze(-1)}

    def _global_scales(self, ranges: torch.Tensor) -> torch.Tensor:
        """The division is in the model's own dtype, as in compressed-tensors 0.20. A matrix of zeros gets 1."""
        return (_LARGEST_SCALE * LARGEST_CODE / ranges).nan_to_num(nan=float("nan"), posinf=1.0).float()


CODEC = Nvfp4Codec
