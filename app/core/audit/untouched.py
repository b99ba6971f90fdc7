"""Compares the tensors that quantization should have left alone."""

from collections.abc import Iterator

import numpy as np

from app.core.audit.accounting import Copy, Ledger
from app.core.audit.findings import Findings
from app.core.audit.peers import ACTIVATION_RANGE
from app.core.audit.smoothing import Smoothing
from app.core.dtypes import FLOAT_DTYPES
from app.core.model.headers import Tensor
from app.core.model.weights import Floats, Weights, to_floats

BLOCK_ELEMENTS = 2**17
_LARGEST_FP8 = 448
# Rounding to each type moves a value by at most this share of it, or this much near zero.
_SPACING = {"BF16": (2**-8, 0), "F16": (2**-11, 2**-24), "F32": (2**-21, 0)}


def compare_copy(copy: Copy, checkpoint: Weights, source: Weights, findings: Findings) -> None:
    have, had = copy.saved.dtype, copy.original.dtype
    if have != had and not (have in FLOAT_DTYPES and had in FLOAT_DTYPES):
        findings.add_tensor("tensor_changed", "Untouched tensors have another type", copy.name, f"{have}, not {had}")
        return
    for first in range(0, copy.elements, BLOCK_ELEMENTS):
        count = min(BLOCK_ELEMENTS, copy.elements - first)
        saved = checkpoint.span(copy.saved, copy.saved_offset + first, count)
        original = source.span(copy.original, copy.original_offset + first, count)
        if have == had:
            differs = saved.view(np.uint8) != original.view(np.uint8)
        else:
            values = to_floats(saved, have)
            differs = (values != _rounded(to_floats(original, had), have)) | np.isinf(values)
        if differs.any():
            position = copy.saved_offset + first + int(differs.argmax()) * count // differs.size
            summary = "Tensors that are not quantized differ from the source's"
            findings.add_tensor("tensor_changed", summary, copy.name, f"first at element {position:,}")
            return
    if have != had:
        findings.add_tensor("tensor_cast", f"Tensors were cast from {had} to {have}", copy.name)


def compare_smoothed(
    copy: Copy, smoothing: Smoothing, checkpoint: Weights, source: Weights, findings: Findings
) -> None:
    """The tensor must be the source's with its factors applied, to within the rounding of its type."""
    assert copy.module is not None
    saved = checkpoint.floats(copy.saved, copy.saved_offset, copy.elements)
    original = source.floats(copy.original, copy.original_offset, copy.elements)
    is_norm = len(copy.original.shape) == 1
    expected = smoothing.rescaled(copy.module, original if is_norm else original.reshape(-1, copy.original.shape[-1]))
    spacing, least = _SPACING.get(copy.original.dtype, (0, 0))
    # A norm that adds 1 to its weight rounds that sum in float32 too.
    allowed = spacing * np.abs(expected.ravel()) + least + 2**-22 * smoothing.norm_offset * is_norm
    differs = ~(np.abs(saved - expected.ravel()) <= allowed)
    if copy.saved.dtype != copy.original.dtype or differs.any():
        summary = "Smoothed tensors are not the source's with the recorded factors applied"
        findings.add_tensor("tensor_changed", summary, copy.name, f"first at element {int(differs.argmax()):,}")


def _rounded(values: Floats, dtype: str) -> Floats:
    """Round to nearest, with ties to even, as torch casts."""
    if dtype == "F32":
        return values
    with np.errstate(over="ignore"):
        if dtype == "F16":
            return values.astype(np.float16).astype(np.float32)
    bits = values.view(np.uint32)
    return ((bits + (0x7FFF + (bits >> 16 & 1))) & 0xFFFF0000).view(np.float32)


def check_additions(ledger: Ledger, checkpoint: Weights, findings: Findings) -> None:
    """Tensors with no original, but with a reason to be there."""
    for name in ledger.cache_scales:
        blocks = _blocks(checkpoint, checkpoint.tensors[name])
        if not all(((block > 0) & (block * _LARGEST_FP8 <= ACTIVATION_RANGE[1])).all() for block in blocks):
            findings.add_tensor("invalid_input_scale", "KV cache scales fit no real keys or values", name)
    for name in ledger.stray_biases:
        if any(block.any() for block in _blocks(checkpoint, checkpoint.tensors[name])):
            findings.add_tensor("unexpected_tensor", "Modules have a bias that the source lacks", name)
        else:
            findings.add_tensor("redundant_tensor", "Biases of zeros were added", name)
    for name in ledger.unverified:
        if all(np.isfinite(block).all() for block in _blocks(checkpoint, checkpoint.tensors[name])):
            findings.add_tensor("unverified_tensor", "Vision or MTP tensors come from another model", name)
        else:
            findings.add_tensor("tensor_changed", "Tensors from another model are not finite", name)


def _blocks(reader: Weights, tensor: Tensor) -> Iterator[Floats]:
    for first in range(0, tensor.elements, BLOCK_ELEMENTS):
        yield reader.floats(tensor, first, min(BLOCK_ELEMENTS, tensor.elements - first))
