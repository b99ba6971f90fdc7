"""Quantized linear layers, the head among them."""

import torch
from vllm.model_executor.kernels import linear as registry
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearKernel
from vllm.model_executor.kernels.linear.scaled_mm.ScaledMMLinearKernel import Int8ScaledMMLinearKernel
from vllm.platforms import PlatformEnum

from reference_kernels import unpack


class _Dequantized:
    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    @classmethod
    def can_implement(cls, config):
        return True, None

    def apply_weights(self, layer, x, bias=None):
        bias = None if bias is None else bias.float()
        return torch.nn.functional.linear(x.float(), layer.dequantized, bias).to(x.dtype)


class ReferenceLinearKernel(_Dequantized, MPLinearKernel):
    @classmethod
    def get_min_capability(cls):
        return -1

    @classmethod
    def can_implement(cls, config):
        if config.group_size > 0 and config.partition_weight_shape[0] % config.group_size:
            return False, "The group size does not divide the input width."
        return True, None

    def process_weights_after_loading(self, layer):
        packed, scales, zero_points = self._get_weight_params(layer)
        packed, scales = (part.data if packed.output_dim == 0 else part.data.T for part in (packed, scales))
        zero_points = zero_points.data if self.config.zero_points else None
        layer.dequantized = unpack.integers(packed, scales, self.config.weight_type.size_bits, zero_points)


class ReferenceInt8LinearKernel(_Dequantized, Int8ScaledMMLinearKernel):
    def process_weights_after_loading(self, layer):
        layer.dequantized = unpack.eight_bit(layer.weight.data, layer.weight_scale.data)


class _Fp8(_Dequantized):
    """vLLM's base classes for FP8 are all about quantizing activations, so these kernels do without them."""

    def __init__(self, config, layer_param_names=()):
        self.config = config

    def input_quant_key(self):
        return None


class ReferenceFp8LinearKernel(_Fp8):
    def process_weights_after_loading(self, layer):
        # By now the scheme has transposed the weight.
        layer.dequantized = unpack.eight_bit(layer.weight.data.T, layer.weight_scale.data)


class ReferenceFp8BlockLinearKernel(_Fp8):
    def process_weights_after_loading(self, layer):
        rows, columns = layer.weight_block_size
        # Scales are spread over the columns here, because the last block may be narrower than the rest.
        scales = layer.weight_scale.data.repeat_interleave(columns, dim=-1)[:, : layer.weight.shape[1]]
        layer.dequantized = unpack.eight_bit(layer.weight.data, scales, rows)


class ReferenceNvFp4LinearKernel(_Dequantized, NvFp4LinearKernel):
    def process_weights_after_loading(self, layer):
        layer.dequantized = unpack.nvfp4(layer.weight.data, layer.weight_scale.data, layer.weight_global_scale.data)


class ReferenceMxFp4LinearKernel(_Dequantized, MxFp4LinearKernel):
    def process_weights_after_loading(self, layer):
        layer.dequantized = unpack.mxfp4(layer.weight.data, layer.weight_scale.data)


def install():
    registry._POSSIBLE_KERNELS[PlatformEnum.CPU] = [ReferenceLinearKernel]
    registry._POSSIBLE_INT8_KERNELS[PlatformEnum.CPU] = [ReferenceInt8LinearKernel]
    registry._POSSIBLE_FP8_KERNELS[PlatformEnum.CPU] = [ReferenceFp8LinearKernel]
    registry._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [ReferenceFp8BlockLinearKernel]
    registry._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [ReferenceNvFp4LinearKernel]
    registry._POSSIBLE_MXFP4_KERNELS[PlatformEnum.CPU] = [ReferenceMxFp4LinearKernel]
    # For weights-only NVFP4, vLLM 0.32 passes over its registry and takes the kernel of this name.
    registry.MarlinNvFp4LinearKernel = ReferenceNvFp4LinearKernel
