"""INT8: one byte a weight, with a scale for each output channel."""

import math
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from app.core.dtypes import FLOAT_DTYPES
from app.core.schemes.method import Algorithm, Method, Situation, Solver, Treatment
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
        # vLLM 0.35 picks its CUTLASS kernel for dense layers on Blackwell too, and that kernel then refuses to run.
        return Support("0.10", runs_from=7.5, native_from=7.5, runs_below=math.inf if experts else 10.0)


class Int8(Method):
    """INT8 weights, and INT8 activations whose scale is found for each token at run time."""

    type: Literal["int8"]
    smoothing: float = Field(default=0.6, ge=0, le=1, title="Smoothing")
    """How much of the activations' outliers SmoothQuant moves into the weights. 0 turns it off."""
    algorithm: Solver | None = Field(default=None, title="Algorithm")
    """How the weights are rounded. Unset: `gptq`."""

    title = "INT8"

    def treatment(self) -> Treatment:
        smoothing: Literal["smoothquant"] | None = "smoothquant" if self.smoothing else None
        algorithm = Algorithm(self.algorithm or "gptq", smoothing=smoothing, smoothing_strength=self.smoothing)
        return Treatment(Int8Scheme(8, inputs="dynamic"), algorithm)

    @property
    def name(self) -> str:
        return "INT8-W8A8"

    def defaults(self, situation: Situation) -> dict[str, object]:
        return {"algorithm": "gptq"}


SCHEMES = (Int8Scheme,)
METHODS = (Int8,)
