"""NVFP4: 4-bit floats in groups of 16. Each group has an FP8 scale, and each fused layer a float32 one above those."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field

from app.core.errors import Problem
from app.core.schemes.method import FULL_GPTQ, Algorithm, Method, Situation, Solver, Treatment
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
        return Support(
            "0.14",  # Earlier versions reject `scale_dtype`.
            runs_from=7.5,
            native_from=10.0 if self.quantizes_inputs else 7.5,
            pads_since_vllm=None if experts else "0.24",  # The CUTLASS kernels for experts do not pad.
            head_since_vllm="0.23",
        )

    def kernel_tile(self, experts: bool) -> Multiples:
        return Multiples(64, 64)

    def weight_arguments(self) -> dict[str, Any]:
        arguments = super().weight_arguments()
        dynamic = arguments.pop("dynamic")  # It goes last, so that the config keeps the bytes that 0.1.0 wrote.
        return arguments | {"scale_dtype": "torch.float8_e4m3fn", "dynamic": dynamic}

    def input_arguments(self) -> dict[str, Any]:
        return self.weight_arguments() | {"dynamic": "local"}


class Nvfp4(Method):
    """FP4 weights, and as a rule FP4 activations, in groups of 16 with FP8 scales."""

    type: Literal["nvfp4"]
    activations: bool = Field(default=True, title="Quantize activations")
    """False keeps the activations in 16 bits on every GPU."""
    algorithm: Solver | None = Field(default=None, title="Algorithm")
    """Unset: `rtn`, which rounds to nearest and gives llm-compressor's bytes."""
    calibrate_all_experts: bool = Field(default=True, title="Calibrate all experts")
    """Send every token through every expert, so that none goes without activation scales."""

    title = "NVFP4"
    later_fields = {"activations": True, "algorithm": "rtn"}

    def treatment(self) -> Treatment:
        scheme = Nvfp4Scheme(4, GROUP_SIZE, inputs="global" if self.activations else "plain")
        algorithm = FULL_GPTQ if self.algorithm == "gptq" else Algorithm()
        return Treatment(scheme, replace(algorithm, scale_search=False, all_experts=self.calibrate_all_experts))

    @property
    def name(self) -> str:
        return "NVFP4" if self.activations else "NVFP4A16"

    @property
    def label(self) -> str:
        return "NVFP4" if self.activations else "NVFP4 W4A16"

    def describe(self, has_experts: bool) -> str:
        stored = "weights and activations (W4A4)" if self.activations else "weights only (W4A16)"
        solved = ["GPTQ", *self.treatment().algorithm.refinements()] * (self.algorithm == "gptq")
        experts = ["every expert calibrated"] * (has_experts and self.activations and self.calibrate_all_experts)
        return ", ".join([f"NVFP4 {stored}, group 16, FP8-E4M3 scales", *solved, *experts])

    def defaults(self, situation: Situation) -> dict[str, object]:
        return {"algorithm": "rtn"}

    def obstacles(self, situation: Situation) -> Iterator[Problem]:
        if situation.backend == "gptqmodel":
            yield Problem(code="backend_mismatch", message="GPTQModel cannot make NVFP4.", hint="Use backend: auto.")
        elif self.algorithm == "gptq" or not self.activations:
            yield from self.needs_stream(situation, "this kind of NVFP4")
        if not self.activations and not self.calibrate_all_experts:
            message = "calibrate_all_experts has no effect while activations are not quantized."
            yield Problem(code="option_unused", message=message, hint="Remove it.", field="calibrate_all_experts")

    def cautions(self, situation: Situation) -> Iterator[Problem]:
        if situation.has_experts and not self.calibrate_all_experts:
            message = "An expert that calibration never reaches gets no activation scale of its own."
            yield Problem(
                code="experts_may_starve", message=message, hint="Leave it on.", field="calibrate_all_experts"
            )

    def notes(self) -> dict[str, Any]:
        return super().notes() if self.algorithm == "gptq" else {}


SCHEMES = (Nvfp4Scheme,)
METHODS = (Nvfp4,)
