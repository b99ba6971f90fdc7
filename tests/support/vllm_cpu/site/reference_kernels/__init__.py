"""A vLLM plug-in that runs quantized layers on any CPU.

vLLM's own loader allocates and fills the packed tensors, so names, shapes and fusing are checked as on a GPU. Only the
arithmetic is replaced: each layer is dequantized once, and multiplied in float32. Like Marlin, these kernels take the
symmetric zero point for granted and leave NVFP4 activations unquantized.
"""


def register():
    from reference_kernels import deltanet, experts, linear

    linear.install()
    experts.install()
    deltanet.install()
