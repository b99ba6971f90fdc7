"""How one module is quantized, and the tensors that this puts on disk."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

from app.core.audit.reader import FLOAT_DTYPES

Format = Literal["gptq", "pack-quantized", "nvfp4-pack-quantized", "int-quantized", "float-quantized"]
InputScales = Literal["none", "global", "static", "static_asymmetric"]

# Every tensor that a quantized module may have beside `weight` and `bias`.
PACKED_PARTS = (
    "qweight", "qzeros", "scales", "g_idx", "weight_packed", "weight_scale", "weight_shape", "weight_zero_point",
    "weight_g_idx", "weight_global_scale", "input_global_scale", "input_scale", "input_zero_point",
)  # fmt: skip


@dataclass(frozen=True)
class Scheme:
    format: Format
    bits: int
    group_size: int | None  # Columns that share a scale. None: all.
    group_rows: int | None = 1  # Likewise for rows.
    symmetric: bool = True
    reordered: bool = False  # A group index says which columns belong together.
    zero_offset: int = 0  # GPTQ's first version stores each zero point less one.
    input_scales: InputScales = "none"

    @property
    def integer(self) -> bool:
        return self.format in ("gptq", "pack-quantized", "int-quantized")

    @property
    def codes_part(self) -> str:
        return "qweight" if self.format == "gptq" else "weight_packed" if "pack" in self.format else "weight"

    @property
    def scales_part(self) -> str:
        return "scales" if self.format == "gptq" else "weight_scale"

    def __str__(self) -> str:
        grouping = f"group {self.group_size}" if self.group_size else "per channel"
        if self.group_rows != 1:
            grouping = f"blocks of {self.group_rows} x {self.group_size}" if self.group_rows else "per tensor"
        return f"{self.format}, {self.bits} bits, {grouping}" + ("" if self.symmetric else ", asymmetric")


@dataclass(frozen=True)
class Part:
    dtypes: tuple[str, ...]
    shape: tuple[int, ...]

    def fits(self, dtype: str, shape: tuple[int, ...]) -> bool:
        return dtype in self.dtypes and (shape == self.shape or (shape == () and self.shape == (1,)))

    def __str__(self) -> str:
        return f"{' or '.join(self.dtypes)} {list(self.shape)}"


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@cache
def parts_of(scheme: Scheme, rows: int, columns: int) -> dict[str, Part]:
    """The tensors of a [rows, columns] module, by the last part of their names."""
    groups = ceil_div(columns, scheme.group_size or columns)
    words_in_row, words_in_column = ceil_div(columns * scheme.bits, 32), ceil_div(rows * scheme.bits, 32)
    if scheme.format == "gptq":
        return {
            "qweight": Part(("I32",), (words_in_row, rows)),
            "qzeros": Part(("I32",), (groups, words_in_column)),
            "scales": Part(FLOAT_DTYPES, (groups, rows)),
            "g_idx": Part(("I32",), (columns,)),
        }
    grid = (ceil_div(rows, scheme.group_rows), groups) if scheme.group_rows else (1,)
    parts = {"weight_scale": Part(FLOAT_DTYPES, grid)}
    if scheme.format == "nvfp4-pack-quantized":
        parts["weight_packed"] = Part(("U8",), (rows, ceil_div(columns, 2)))
        parts["weight_scale"] = Part(("F8_E4M3",), grid)
        parts["weight_global_scale"] = Part(("F32",), (1,))
    elif scheme.format == "pack-quantized":
        parts["weight_packed"] = Part(("I32",), (rows, words_in_row))
        parts["weight_shape"] = Part(("I64", "I32"), (2,))
        if not scheme.symmetric:
            parts["weight_zero_point"] = Part(("I32",), (words_in_column, groups))
    else:
        parts["weight"] = Part(("I8" if scheme.integer else "F8_E4M3",), (rows, columns))
        if not scheme.symmetric:
            parts["weight_zero_point"] = Part(("I8",), grid)
    if scheme.reordered:
        parts["weight_g_idx"] = Part(("I32",), (columns,))
    if scheme.input_scales == "global":
        parts["input_global_scale"] = Part(("F32",), (1,))
    elif scheme.input_scales != "none":
        parts["input_scale"] = Part(FLOAT_DTYPES, (1,))
    if scheme.input_scales == "static_asymmetric":
        parts["input_zero_point"] = Part(("I8", "I32"), (1,))
    return parts
