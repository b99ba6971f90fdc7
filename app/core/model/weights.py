"""The one reader of a model's weights, for the steps and for the audit.

It gives a projection as a plain matrix however the files keep it, and it converts BF16 and FP8, which NumPy lacks.
"""

import errno
import math
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from app.core.dtypes import DTYPE_BYTES
from app.core.errors import QuantkilnError
from app.core.model.anatomy import Linear
from app.core.model.files import ModelFiles
from app.core.model.headers import Tensor

Array = NDArray[Any]
Floats = NDArray[np.float32]

_PIECE_BYTES = 32 * 2**20
_READERS = 8  # One thread copies from the page cache at a fraction of the memory's speed.
_STORAGE = {
    "F16": "<u2", "BF16": "<u2", "F32": "<f4", "F64": "<f8", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8",
}  # fmt: skip


def _e4m3(code: int) -> float:
    exponent, mantissa = code >> 3 & 15, code & 7
    size = math.ldexp(8 + mantissa, exponent - 10) if exponent else math.ldexp(mantissa, -9)
    return math.nan if code & 127 == 127 else -size if code & 128 else size


_TABLES = {
    "F8_E4M3": np.array([_e4m3(code) for code in range(256)], np.float32),
    # A table is three times faster than NumPy's own conversion.
    "F16": np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32),
}


def to_floats(stored: Array, dtype: str) -> Floats:
    """A new array with the values of `stored`, which is as `Weights` gave it."""
    if dtype == "BF16":
        widened = stored.astype(np.uint32)
        widened <<= 16
        return widened.view(np.float32)
    if dtype in _TABLES:
        return _TABLES[dtype].take(stored, mode="wrap")
    return stored.astype(np.float32)


class Weights:
    """One model's weight files. It reads rather than maps them, so the process holds only the piece in hand."""

    def __init__(self, folder: Path, files: ModelFiles) -> None:
        self.folder = folder
        self.files = files
        self.tensors = files.tensors
        self._descriptors: dict[str, int] = {}

    def __enter__(self) -> Self:
        try:
            for name in self.files.weight_files:
                self._descriptors[name] = os.open(self.folder / name, os.O_RDONLY)
        except OSError:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def locate(self, linear: Linear) -> Tensor:
        """A projection as a tensor of its own, even where it is a slice of a layer's fused experts."""
        stored = self.tensors[linear.tensor]
        start = stored.start + linear.offset * DTYPE_BYTES[stored.dtype]
        return replace(stored, shape=(linear.rows, linear.columns), start=start)

    def read_into(self, reads: Iterable[tuple[Tensor, memoryview]]) -> None:
        """Fill each buffer with a whole tensor's bytes, on several threads."""
        pieces = []
        for stored, buffer in reads:
            if len(buffer) != stored.nbytes:
                message = f"{stored.file} has a tensor of shape {list(stored.shape)}, and the config implies another."
                hint = "Use the config.json that was saved with these weights."
                raise QuantkilnError("invalid_config", message, hint, "model")
            starts = range(0, len(buffer), _PIECE_BYTES)
            pieces += [(buffer[at : at + _PIECE_BYTES], stored.file, stored.start + at) for at in starts]
        try:
            with ThreadPoolExecutor(_READERS) as pool:
                list(pool.map(lambda piece: self._read(*piece), pieces))
        except OSError as error:
            message = f"{error.filename or self.folder} cannot be read: {error.strerror}."
            raise QuantkilnError("corrupt_weights", message, "Check the source's files, and retry.") from error

    def span(self, tensor: Tensor, first: int = 0, count: int | None = None) -> Array:
        """Consecutive elements, flat and as stored."""
        result = np.empty(tensor.elements if count is None else count, _storage(tensor))
        self._fill(result, tensor, first)
        return result

    def floats(self, tensor: Tensor, first: int = 0, count: int | None = None) -> Floats:
        return to_floats(self.span(tensor, first, count), tensor.dtype)

    def rows(self, tensor: Tensor, start: int, stop: int) -> Array:
        width = tensor.shape[1]
        return self.span(tensor, start * width, (stop - start) * width).reshape(-1, width)

    def columns(self, tensor: Tensor, start: int, stop: int) -> Array:
        height, width = tensor.shape
        if stop - start == width:
            return self.rows(tensor, 0, height)
        result = np.empty((height, stop - start), _storage(tensor))
        for row in range(height):
            self._fill(result[row], tensor, row * width + start)
        return result

    def _fill(self, target: Array, tensor: Tensor, first: int) -> None:
        self._read(target.data, tensor.file, tensor.start + first * target.itemsize)

    def _read(self, buffer: memoryview, file: str, position: int) -> None:
        if os.preadv(self._descriptors[file], [buffer], position) != buffer.nbytes:
            raise OSError(errno.EIO, "it became shorter while it was read", file)


def _storage(tensor: Tensor) -> str:
    return _STORAGE.get(tensor.dtype) or f"<u{DTYPE_BYTES[tensor.dtype]}"
