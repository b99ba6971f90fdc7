"""FP8: E4M3 weights with a scale for each output channel, or for each block of 128 x 128."""

from dataclasses import dataclass

from app.core.dtypes import FLOAT_DTYPES
from app.core.schemes.scheme import Part, Scheme, Support


@dataclass(frozen=True)
class Fp8Scheme(Scheme):
    format = "float-quantized"
    title = "FP8"
    integer = False
    allowed_bits = (8,)
    strategies = ("group", "channel", "tensor", "block")
    codes_part = "weight"
    kernels = r"(?i)fp8|w=float8"

    def weight_parts(self, rows: int, columns: int) -> dict[str, Part]:
        return {
            "weight": Part(("F8_E4M3",), (rows, columns)),
            "weight_scale": Part(FLOAT_DTYPES, self.scale_shape(rows, columns)),
        }

    def support(self, experts: bool) -> Support:
        return Support("0.10", runs_from=7.5, native_from=8.9)


SCHEMES = (Fp8Scheme,)
