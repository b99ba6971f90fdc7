"""INT8: one byte a weight, with a scale for each output channel."""

from dataclasses import dataclass

from app.core.dtypes import FLOAT_DTYPES
from app.core.schemes.scheme import Part, Scheme, Support


@dataclass(frozen=True)
class Int8Scheme(Scheme):
    format = "int-quantized"
    title = "INT8"
    integer = True
    allowed_bits = tuple(range(2, 9))
    strategies = ("group", "channel", "tensor")
    codes_part = "weight"
    kernels = r"(?i)int8"

    def weight_parts(self, rows: int, columns: int) -> dict[str, Part]:
        scales = self.scale_shape(rows, columns)
        parts = {"weight": Part(("I8",), (rows, columns)), "weight_scale": Part(FLOAT_DTYPES, scales)}
        if not self.symmetric:
            parts["weight_zero_point"] = Part(("I8",), scales)
        return parts

    def support(self, experts: bool) -> Support:
        return Support("0.10", runs_from=7.5, native_from=7.5)


SCHEMES = (Int8Scheme,)
