"""Safetensors headers: parsed as untrusted input, and written without a tensor library."""

import json
import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from app.core.dtypes import DTYPE_BYTES
from app.core.errors import QuantkilnError

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # The safetensors library's own limit.


@dataclass(frozen=True, slots=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    file: str
    start: int  # This counts from the start of the file, not of its data section.

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * DTYPE_BYTES[self.dtype]


def header_length(file: str, first_bytes: bytes, file_size: int) -> int:
    """The length of the JSON header that follows a file's first eight bytes."""
    if first_bytes.startswith(b"version "):
        raise QuantkilnError(
            "corrupt_weights",
            f"{file} is a Git LFS pointer, not weights.",
            "Run `git lfs pull` in the folder.",
            "model",
        )
    if len(first_bytes) < LENGTH_BYTES:
        raise _corrupt(file, "it is shorter than a header")
    length: int = struct.unpack("<Q", first_bytes[:LENGTH_BYTES])[0]
    if length > min(MAX_HEADER_BYTES, file_size - LENGTH_BYTES):
        raise _corrupt(file, f"it declares a header of {length:,} bytes")
    return length


def parse_header(file: str, header: bytes, file_size: int) -> dict[str, Tensor]:
    """The tensors of one file. They must tile its data section exactly, as loaders demand."""
    try:
        entries = json.loads(header.decode(), object_pairs_hook=_strict_object, parse_constant=int)  # int refuses NaN.
    except (ValueError, RecursionError):
        raise _corrupt(file, "its header is not JSON") from None
    if not isinstance(entries, dict):
        raise _corrupt(file, "its header is not a JSON object")
    metadata = entries.pop("__metadata__", None)
    if metadata is not None and not (isinstance(metadata, dict) and all(isinstance(v, str) for v in metadata.values())):
        raise _corrupt(file, "its metadata holds something other than text")
    data_start = LENGTH_BYTES + len(header)
    tensors = {name: _parse_entry(file, name, entry, data_start) for name, entry in entries.items()}
    position = data_start
    for start, size, name in sorted((tensor.start, tensor.nbytes, name) for name, tensor in tensors.items()):
        if start != position:
            raise _corrupt(file, f"{name} overlaps its neighbour or leaves a gap")
        position += size
    if position != file_size:
        raise _corrupt(file, f"its header describes {position:,} bytes but it has {file_size:,}")
    return tensors


def encode_header(tensors: Iterable[tuple[str, Tensor]]) -> bytes:
    """The bytes that precede these tensors' data, laid out in the order given."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in tensors:
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return struct.pack("<Q", len(header)) + header


def _strict_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python reads repeated keys and lone surrogates, which the loaders' parser does not."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError
    for key, value in pairs:
        (key + value if isinstance(value, str) else key).encode()
    return fields


def _parse_entry(file: str, name: str, entry: Any, data_start: int) -> Tensor:
    try:
        dtype, shape, (start, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        well_formed = (
            dtype in DTYPE_BYTES
            and isinstance(shape, list)
            and len(shape) <= 16
            and all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, end))
            and math.prod(filter(None, shape)) < 2**60  # A zero would let the other sizes be anything.
        )
    except (TypeError, KeyError, ValueError):
        well_formed = False
    if not well_formed:
        raise _corrupt(file, f"the entry for {name} is malformed or has an unknown dtype")
    tensor = Tensor(dtype, tuple(shape), file, data_start + start)
    if tensor.nbytes != end - start:
        raise _corrupt(file, f"the shape of {name} disagrees with its size")
    return tensor


def _corrupt(file: str, reason: str) -> QuantkilnError:
    message = f"{file} is not a valid safetensors file: {reason}."
    return QuantkilnError("corrupt_weights", message, "Download or save the model again.", "model")
