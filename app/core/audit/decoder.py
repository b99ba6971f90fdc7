"""Unpacks quantized modules a panel of rows at a time. It shares no code with the libraries that packed them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from app.core.audit.modules import QuantizedModule
from app.core.model.weights import Array, Floats, Weights, to_floats
from app.core.schemes.gptq import GptqInt
from app.core.schemes.scheme import Scheme, ceil_div

PANEL_ELEMENTS = 2**22
_ROW_ALIGNMENT = 32  # So many zero points fill whole words at any number of bits.

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_FP4 = np.concatenate([_E2M1, -_E2M1])
# One look-up gives both values of a byte, the low nibble first.
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], axis=1).view(np.uint64).ravel()


@dataclass(frozen=True)
class Panel:
    """weight = (level - zero) * scale, where scales and zeros are [rows, groups]."""

    first_row: int
    codes: Array  # [rows, packed columns]
    scales: Floats
    zeros: Floats | None  # A symmetric scheme has none, as `levels` are already centred.


def unpack(packed: Array, bits: int, count: int) -> Array:
    """The first `count` unsigned fields of each row, which is a little-endian stream of bits."""
    data = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        fields = data
    elif bits == 4:
        spread = data.astype(np.uint16)
        spread |= spread << np.uint16(4)
        spread &= 0x0F0F
        fields = spread.view(np.uint8)
    else:
        starts = np.arange(count) * bits
        low = starts >> 3
        pairs = data.take(low + 1, axis=1, mode="clip").astype(np.uint16) << 8 | data.take(low, axis=1)
        fields = (pairs >> (starts & 7).astype(np.uint16) & (1 << bits) - 1).astype(np.uint8)
    return fields[:, :count]


def levels(codes: Array, scheme: Scheme, columns: int) -> Floats:
    """What the codes stand for, before scaling. Integers are centred on zero."""
    if not scheme.integer and scheme.bits == 4:
        return _FP4_PAIRS.take(codes, mode="wrap").view(np.float32)[:, :columns]
    if scheme.codes_part == "weight":
        return to_floats(codes, "I8" if scheme.integer else "F8_E4M3")
    return _centred(unpack(codes, scheme.bits, columns), scheme.bits)


def _centred(fields: Array, bits: int) -> Floats:
    return (fields - np.uint8(1 << bits - 1)).view(np.int8).astype(np.float32)


class Decoder:
    def __init__(self, packed: QuantizedModule, checkpoint: Weights) -> None:
        self._reader, self._parts, self.scheme = checkpoint, packed.parts, packed.scheme
        self.rows, self.columns = packed.module.saved.rows, packed.module.saved.columns
        self.group_size = min(self.scheme.group_size or self.columns, self.columns)
        self.groups = ceil_div(self.columns, self.group_size)
        self.global_scale = self.scalar("weight_global_scale")

    def scalar(self, part: str) -> float | None:
        tensor = self._parts.get(part)
        return float(self._reader.floats(tensor)[0]) if tensor else None

    def vector(self, part: str) -> Array | None:
        tensor = self._parts.get(part)
        return self._reader.span(tensor) if tensor else None

    def panels(self) -> Iterator[Panel]:
        count = ceil_div(self.rows * self.columns, PANEL_ELEMENTS)
        height = ceil_div(self.rows, count * _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        read = self._transposed_panel if self.scheme.transposed else self._compressed_panel
        for start in range(0, self.rows, height):
            yield read(start, min(start + height, self.rows))

    def weights(self, panel: Panel, rows: slice, order: Array | None = None) -> Floats:
        """The decoded rows. `order` sorts the columns of a reordered module into their groups."""
        values = levels(panel.codes[rows], self.scheme, self.columns)
        if order is not None:
            values = values.take(order, axis=1)
        if panel.zeros is not None:
            values -= self.by_column(panel.zeros[rows])
        values *= self.by_column(panel.scales[rows])
        return values

    def by_column(self, by_group: Floats) -> Floats:
        # Broadcasting over a short last axis is several times slower than this.
        return by_group if self.groups == 1 else by_group.repeat(self.group_size, axis=1)[:, : self.columns]

    def _transposed_panel(self, start: int, stop: int) -> Panel:
        assert isinstance(self.scheme, GptqInt)  # No other layout is transposed.
        bits, parts, reader = self.scheme.bits, self._parts, self._reader
        codes = _transposed(reader.columns(parts["qweight"], start, stop))
        scales = _transposed(to_floats(reader.columns(parts["scales"], start, stop), parts["scales"].dtype))
        words = reader.columns(parts["qzeros"], start * bits // 32, ceil_div(stop * bits, 32))
        if self.scheme.zero_offset and bits != 3:
            # Writers subtract the ones from whole words, so a zero point of 0 borrows from its neighbour.
            fields = unpack(words.view(np.uint32) + np.uint32(0xFFFFFFFF // ((1 << bits) - 1)), bits, stop - start)
        else:
            fields = (unpack(words, bits, stop - start) + np.uint8(self.scheme.zero_offset)) & (1 << bits) - 1
        zeros = _centred(fields, bits)
        return Panel(start, codes, scales, _transposed(zeros) if zeros.any() else None)

    def _compressed_panel(self, start: int, stop: int) -> Panel:
        bits, parts = self.scheme.bits, self._parts
        scales = self._grid("weight_scale", start, stop)
        if self.scheme.exponent_scales:
            scales = np.exp2(scales - np.float32(127))
        if self.global_scale is not None:
            scales /= np.float32(self.global_scale)
        zeros = None
        if not self.scheme.symmetric and self.scheme.codes_part == "weight_packed":
            words = self._reader.rows(parts["weight_zero_point"], start * bits // 32, ceil_div(stop * bits, 32))
            zeros = _transposed(_centred(unpack(words.T, bits, stop - start), bits))
        elif not self.scheme.symmetric:
            zeros = self._grid("weight_zero_point", start, stop)
        return Panel(start, self._reader.rows(parts[self.scheme.codes_part], start, stop), scales, zeros)

    def _grid(self, part: str, start: int, stop: int) -> Floats:
        """A value for each row and group, however many rows share one."""
        height = self.scheme.group_rows or self.rows
        first, last = start // height, ceil_div(stop, height)
        grid = self._reader.floats(self._parts[part], first * self.groups, (last - first) * self.groups)
        grid = grid.reshape(-1, self.groups)
        return grid if height == 1 else grid[np.arange(start, stop) // height - first]


def _transposed(matrix: Array) -> Array:
    """In strips, since a whole transposition at a power-of-two width misses the cache at every element."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), 32):
        result[:, start : start + 32] = matrix[start : start + 32].T
    return result
