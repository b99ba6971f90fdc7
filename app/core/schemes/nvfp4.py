"""NVFP4: 4-bit floats in groups of 16. Each group has an FP8 scale, and each fused layer a float32 one above those."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from app.core.errors import Problem
from app.core.schemes.method import Algorithm, Method, Situation, Treatment
from app.core.schemes.scheme import Multiples, Part, Scheme, Support, ceil_div

GROUP_SIZE = 16


@dataclass(frozen=True)
class Nvfp4Scheme(Scheme):
    format = "nvfp4-pack-quantized"
    title = "NVFP4"
    integer = False
    allowed_bits = (4,)
    strategies = ("tensor_group",)
    fixed_group_size = GROUP_SIZE
    codes_part = "weight_packed"
    kernels = r"(?i)nvfp4|w=float4e2m1"

    def weight_parts(self, rows: int, columns: int) -> dict[str, Part]:
        return {
            "weight_packed": Part(("U8",), (rows, ceil_div(columns, 2))),
            "weight_scale": Part(("F8_E4M3",), self.scale_shape(rows, columns)),
            "weight_global_scale": Part(("F32",), (1,)),
        }

    def support(self, experts: bool) -> Support:
        return Support("0.10", runs_from=7.5, native_from=10.0 if self.quantizes_inputs else 7.5)

    def kernel_tile(self, experts: bool) -> Multiples:
        return Multiples(64, 64)

    def weight_arguments(self) -> dict[str, Any]:
        arguments = super().weight_arguments()
        dynamic = arguments.pop("dynamic")
        return arguments | {"scale_dtype": "torch.float8_e4m3fn", "dynamic": dynamic}

    def input_arguments(self) -> dict[str, Any]:
        return self.weight_arguments() | {"dynamic": "local"}


class Nvfp4(Method):
    """FP4 weights and activations, in groups of 16 with FP8 scales."""

    type: Literal["nvfp4"]
    calibrate_all_experts: bool = Field(default=True, title="Calibrate all experts")
    """Send every token through every expert, so that none goes without activation scales."""

    title = "NVFP4"

    def treatment(self) -> Treatment:
        return Treatment(Nvfp4Scheme(4, GROUP_SIZE, inputs="global"), Algorithm(all_experts=self.calibrate_all_experts))

    def describe(self, has_experts: bool) -> str:
        experts = ", every expert calibrated" if has_experts and self.calibrate_all_experts else ""
        return f"NVFP4 weights and activations (W4A4), group 16, FP8-E4M3 scales{experts}"

    def obstacles(self, situation: Situation) -> Iterator[Problem]:
        if situation.backend == "gptqmodel":
            yield Problem(code="backend_mismatch", message="GPTQModel cannot make NVFP4.", hint="Use backend: auto.")

    def cautions(self, situation: Situation) -> Iterator[Problem]:
        if situation.has_experts and not self.calibrate_all_experts:
            message = "An expert that calibration never reaches gets no activation scale of its own."
            yield Problem(
                code="experts_may_starve", message=message, hint="Leave it on.", field="calibrate_all_experts"
            )

    def notes(self) -> dict[str, Any]:
        return {}


SCHEMES = (Nvfp4Scheme,)
METHODS = (Nvfp4,)
