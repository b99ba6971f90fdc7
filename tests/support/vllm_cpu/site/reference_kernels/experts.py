"""Quantized experts. vLLM 0.32 has no registry for these, and its loader goes by the methods' class names, so the
methods are changed in place."""

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.int8 import Int8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.quantization import auto_gptq
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4 as mxfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4 as nvfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as fp8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_int8 as int8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as wna16,
)

from reference_kernels import unpack

logger = init_logger("vllm.reference_kernels")


class _Routed:
    """Tells vLLM to do the routing itself, and to hand over each token's experts."""

    @staticmethod
    def is_monolithic():
        return False


def _select(backend, kind):
    def select(*args, **kwargs):
        logger.info_once("Using 'REFERENCE' %s MoE backend.", kind)
        return backend, _Routed

    return select


def _gptq_weight(method, layer, name):
    packed, scales = (getattr(layer, f"{name}_{part}").data.mT for part in ("qweight", "scales"))
    return unpack.integers(packed, scales, method.quant_config.weight_bits)


def _wna16_weight(method, layer, name):
    packed, scales = (getattr(layer, f"{name}_weight_{part}").data for part in ("packed", "scale"))
    zero_points = None if method.symmetric else getattr(layer, f"{name}_weight_zero_point").data
    return unpack.integers(packed, scales, method.num_bits, zero_points)


def _eight_bit_weight(method, layer, name):
    block_rows, _ = method.weight_quant.block_structure or (1, None)
    values, scales = (getattr(layer, f"{name}_{part}").data for part in ("weight", "weight_scale"))
    return unpack.eight_bit(values, scales, block_rows)


def _mxfp4_weight(method, layer, name):
    return unpack.mxfp4(*(getattr(layer, f"{name}_weight_{part}").data for part in ("packed", "scale")))


def _start_mxfp4(method, moe):
    """This method has no function that selects a backend. Its constructor would announce Marlin."""
    mxfp4.CompressedTensorsMoEMethod.__init__(method, moe)
    method.group_size = 32
    method.mxfp4_backend, method.experts_cls = _select(mxfp4.Mxfp4MoeBackend.EMULATION, "MxFp4")()


def _nvfp4_weight(method, layer, name):
    parts = ("packed", "scale", "global_scale")
    packed, scales, divisors = (getattr(layer, f"{name}_weight_{part}").data for part in parts)
    # As in vLLM's kernels, the gate's global scale serves the up projection too.
    return unpack.nvfp4(packed, scales, 1 / divisors.reshape(len(packed), -1, 1)[:, :1])


def _apply(method, layer, x, topk_weights, topk_ids, **unused):
    if layer.activation.value != "silu" or layer.apply_router_weight_on_input:
        raise NotImplementedError("The reference experts are plain SwiGLU.")
    gate_up, down = layer.dequantized
    output = torch.zeros(x.shape)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        tokens, slots = torch.where(topk_ids == expert)
        gate, up = (x[tokens].float() @ gate_up[expert].T).chunk(2, dim=-1)
        result = (torch.nn.functional.silu(gate) * up) @ down[expert].T
        output.index_add_(0, tokens, result * topk_weights[tokens, slots, None])
    return output.to(x.dtype)


def _replace_arithmetic(method_class, weight):
    def process_weights_after_loading(method, layer):
        layer.dequantized = [weight(method, layer, name) for name in ("w13", "w2")]

    method_class.process_weights_after_loading = process_weights_after_loading
    method_class.get_fused_moe_quant_config = lambda method, layer: None
    method_class.apply = _apply


def install():
    auto_gptq.select_wna16_moe_backend = wna16.select_wna16_moe_backend = _select(WNA16MoEBackend.EMULATION, "WNA16")
    nvfp4.select_nvfp4_moe_backend = _select(NvFp4MoeBackend.EMULATION, "NvFp4")
    fp8.select_fp8_moe_backend = _select(Fp8MoeBackend.TRITON, "Fp8")
    int8.select_int8_moe_backend = _select(Int8MoeBackend.TRITON, "Int8")
    mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod.__init__ = _start_mxfp4
    _replace_arithmetic(fp8.CompressedTensorsW8A8Fp8MoEMethod, _eight_bit_weight)
    _replace_arithmetic(int8.CompressedTensorsW8A8Int8MoEMethod, _eight_bit_weight)
    _replace_arithmetic(mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod, _mxfp4_weight)
    _replace_arithmetic(auto_gptq.AutoGPTQMoEMethod, _gptq_weight)
    _replace_arithmetic(wna16.CompressedTensorsWNA16MoEMethod, _wna16_weight)
    _replace_arithmetic(nvfp4.CompressedTensorsW4A4Nvfp4MoEMethod, _nvfp4_weight)
