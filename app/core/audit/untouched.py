"""Compares the tensors that quantization should have left alone."""

from collections.abc import Iterator

import numpy as np

from app.core.audit.accounting import Copy, Ledger
from app.core.audit.findings import Findings
from app.core.dtypes import FLOAT_DTYPES
from app.core.model.headers import Tensor
from app.core.model.weights import Floats, Weights, to_floats

BLOCK_ELEMENTS = 2**17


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
        if not all(((block > 0) & np.isfinite(block)).all() for block in _blocks(checkpoint, checkpoint.tensors[name])):
            findings.add_tensor("invalid_input_scale", "KV cache scales are not positive and finite", name)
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
