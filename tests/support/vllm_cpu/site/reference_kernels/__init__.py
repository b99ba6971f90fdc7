"""A vLLM plug-in that runs quantized layers on any CPU.

vLLM's own loader allocates and fills the packed tensors, so names, shapes and fusing are checked as on a GPU. Only the
arithmetic is replaced: each layer is dequantized once, and multiplied in float32. Like Marlin, these kernels take a
symmetric zero point for granted and leave activations unquantized. So that a report can say so, each one that vLLM logs
has a name that begins with "Reference".
"""


def register():
    from reference_kernels import attention, deltanet, experts, linear

    linear.install()
    experts.install()
    deltanet.install()
    attention.install()
