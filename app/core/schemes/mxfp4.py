"""MXFP4: 4-bit floats in groups of 32, each group with a power of two as its scale."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from app.core.schemes.method import FULL_GPTQ, Algorithm, Method, Situation, Solver, Treatment
from app.core.schemes.scheme import Multiples, Part, Scheme, Support, ceil_div

GROUP_SIZE = 32


@dataclass(frozen=True)
class Mxfp4Scheme(Scheme):
    format = "mxfp4-pack-quantized"
    title = "MXFP4"
    integer = False
    allowed_bits = (4,)
    strategies = ("group",)
    fixed_group_size = GROUP_SIZE
    codes_part = "weight_packed"
    exponent_scales = True
    kernels = r"(?i)mxfp4"

    def weight_parts(self, rows: int, columns: int) -> dict[str, Part]:
        return {
            "weight_packed": Part(("U8",), (rows, ceil_div(columns, 2))),
            "weight_scale": Part(("U8",), self.scale_shape(rows, columns)),
        }

    def support(self, experts: bool) -> Support:
        return Support("0.15" if experts else "0.14", runs_from=8.0, native_from=10.0, float16=False)

    def multiples(self, experts: bool) -> Multiples:
        # vLLM 0.35 does not pad experts in this scheme, and its CUTLASS kernel works in tiles of 128.
        return Multiples(128, 128) if experts else super().multiples(experts)

    def weight_arguments(self) -> dict[str, Any]:
        return super().weight_arguments() | {"scale_dtype": "torch.uint8"}

    def input_arguments(self) -> dict[str, Any]:
        return self.weight_arguments() | {"dynamic": True}


class Mxfp4(Method):
    """FP4 weights in groups of 32. On Blackwell, vLLM quantizes the activations too, whatever the config says."""

    type: Literal["mxfp4"]
    algorithm: Solver | None = Field(default=None, title="Algorithm")
    """How the weights are rounded. Unset: `gptq`. `rtn` loses more, but needs no calibration data."""

    title = "MXFP4"

    def treatment(self) -> Treatment:
        algorithm = Algorithm() if self.algorithm == "rtn" else FULL_GPTQ
        return Treatment(Mxfp4Scheme(4, GROUP_SIZE, inputs="dynamic"), algorithm)

    def defaults(self, situation: Situation) -> dict[str, object]:
        return {"algorithm": "gptq"}


SCHEMES = (Mxfp4Scheme,)
METHODS = (Mxfp4,)
