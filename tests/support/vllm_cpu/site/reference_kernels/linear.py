"""GPTQ, compressed-tensors integer and NVFP4 linear layers."""

import torch
from vllm.model_executor.kernels import linear as registry
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearKernel
from vllm.platforms import PlatformEnum

from reference_kernels import unpack


class _Dequantized:
    def apply_weights(self, layer, x, bias=None):
        bias = None if bias is None else bias.float()
        return torch.nn.functional.linear(x.float(), layer.dequantized, bias).to(x.dtype)


class ReferenceLinearKernel(_Dequantized, MPLinearKernel):
    @classmethod
    def get_min_capability(cls):
        return -1

    @classmethod
    def can_implement(cls, config):
        if config.zero_points:
            return False, "Only symmetric weights are supported."
        if config.group_size > 0 and config.partition_weight_shape[0] % config.group_size:
            return False, "The group size does not divide the input width."
        return True, None

    def process_weights_after_loading(self, layer):
        packed, scales, _ = self._get_weight_params(layer)
        packed, scales = (part.data if packed.output_dim == 0 else part.data.T for part in (packed, scales))
        layer.dequantized = unpack.integers(packed, scales, self.config.weight_type.size_bits)


class ReferenceNvFp4LinearKernel(_Dequantized, NvFp4LinearKernel):
    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    @classmethod
    def can_implement(cls, config):
        return True, None

    def process_weights_after_loading(self, layer):
        layer.dequantized = unpack.nvfp4(layer.weight.data, layer.weight_scale.data, layer.weight_global_scale.data)


def install():
    registry._POSSIBLE_KERNELS[PlatformEnum.CPU] = [ReferenceLinearKernel]
    registry._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [ReferenceNvFp4LinearKernel]
