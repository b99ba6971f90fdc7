"""vLLM's own CUDA platform with a made-up card, whose tensors lie in host memory."""

import importlib
import sys
import types

import torch

# These link against NVIDIA's driver, and vLLM 0.35 does not start on its CUDA platform without them.
_EXTENSIONS = ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C")
# These kernel libraries ask the driver about the card. vLLM takes them for not installed, and picks kernels of its own.
_LIBRARIES = ("humming", "flashinfer", "deep_gemm", "vllm.third_party.deep_gemm")
# Layers look these up when they are built, but only a forward pass calls them.
_FORWARD_OPERATORS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_tanh", "gelu_new")


def _repack_for_marlin(packed, size_k, size_n, bits, *_):
    return packed.reshape(size_k // 16, size_n * bits // 2)


# The operators that loading calls. Those that reorder weights for a kernel give the right shape and nothing more.
_OPERATORS = {
    "cutlass_scaled_mm_supports_fp8": lambda capability: capability >= 89,
    "cutlass_scaled_mm_supports_block_fp8": lambda capability: capability >= 90,
    "cutlass_scaled_mm_supports_fp4": lambda capability: capability >= 100,
    "cutlass_group_gemm_supported": lambda capability: capability >= 90,
    "mxfp4_experts_quant_supported": lambda capability: capability >= 100,
    "gptq_marlin_repack": _repack_for_marlin,
    "machete_prepack_B": lambda packed, *_: packed,
}


class _Unused:
    def __init__(self, *_, **__):
        pass


def install(major, minor):
    sys.modules.update({name: types.ModuleType(name) for name in _EXTENSIONS})
    sys.modules.update(dict.fromkeys(_LIBRARIES))
    # Nothing is compiled here, and importing the compiler's passes would need most of the operators.
    sys.modules["vllm.compilation.passes.pass_manager"] = types.SimpleNamespace(PostGradPassManager=None)
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class PretendedGpu(NonNvmlCudaPlatform):
        device_type = "cpu"
        dist_backend = "gloo"
        get_device_capability = staticmethod(lambda device_id=0: DeviceCapability(major, minor))
        get_device_name = staticmethod(lambda device_id=0: "Pretended GPU")
        get_device_total_memory = staticmethod(lambda device_id=0: 80 * 2**30)
        num_compute_units = staticmethod(lambda device_id=0: 132)
        device_count = staticmethod(lambda: 8)
        is_integrated_gpu = staticmethod(lambda device_id=0: False)
        is_pin_memory_available = staticmethod(lambda: False)

    vllm.platforms.current_platform = PretendedGpu()
    # This module would take the stand-ins for real operators, and fail to register their shape functions.
    importlib.import_module("vllm._custom_ops")
    for name in _FORWARD_OPERATORS:
        setattr(torch.ops._C, name, None)
    for name, stand_in in _OPERATORS.items():
        setattr(torch.ops._C, name, stand_in)
    # Layers create streams and events for their forward pass.
    torch.cuda.Stream = torch.cuda.Event = _Unused
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
