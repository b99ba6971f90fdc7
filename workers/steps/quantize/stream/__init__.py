"""The stream backend: one decoder layer at a time, from safetensors to packed tensors."""

from workers.steps.quantize.stream.run import quantize

__all__ = ["quantize"]
