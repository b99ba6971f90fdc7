"""FP8: E4M3 weights with a scale for each output channel, or for each block of 128 x 128."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from app.core.dtypes import FLOAT_DTYPES
from app.core.schemes.method import Algorithm, Method, Treatment
from app.core.schemes.scheme import Part, Scheme, Support

_BLOCK = 128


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
        if self.group_rows == 1:
            return Support("0.10", runs_from=7.5, native_from=8.9)
        # On Ada, vLLM 0.35 prefers Marlin for dense blocks, and Marlin keeps the activations in 16 bits.
        return Support(
            "0.11",
            runs_from=7.5,
            native_from=8.9 if experts else 9.0,
            head_since_vllm=None,
            weights_only_since_vllm="0.16",
        )

    def input_arguments(self) -> dict[str, Any]:
        grouping = {"strategy": "group", "group_size": self.group_size} if self.group_size else {"strategy": "token"}
        return {"num_bits": 8, "type": "float", **grouping, "symmetric": True, "dynamic": True}


class Fp8(Method):
    """FP8 weights, and FP8 activations whose scales are found at run time. It needs no calibration data."""

    type: Literal["fp8"]
    granularity: Literal["channel", "block"] = Field(default="channel", title="Granularity")
    """What shares a scale: an output channel and a token, or a block of 128 x 128 weights and 128 inputs."""

    title = "FP8"

    def treatment(self) -> Treatment:
        if self.granularity == "block":
            return Treatment(Fp8Scheme(8, _BLOCK, _BLOCK, inputs="dynamic"), Algorithm())
        return Treatment(Fp8Scheme(8, inputs="dynamic"), Algorithm())

    @property
    def name(self) -> str:
        return "FP8-block" if self.granularity == "block" else "FP8-dynamic"

    @property
    def label(self) -> str:
        return "FP8 block" if self.granularity == "block" else "FP8"

    def finer_variants(self) -> Iterator[tuple[str, object]]:
        if self.granularity == "block":
            yield "granularity", "channel"


SCHEMES = (Fp8Scheme,)
METHODS = (Fp8,)
