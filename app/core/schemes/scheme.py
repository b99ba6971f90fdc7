"""What every scheme must say about how a module is stored and run."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal

from app.core.dtypes import DTYPE_BYTES, FLOAT_DTYPES

Container = Literal["gptq", "compressed-tensors"]
Inputs = Literal["plain", "dynamic", "global", "static", "static_asymmetric"]
"""How activations are quantized: not at all, with scales found at run time, or with the help of a stored scale."""

# These are all the tensors that a quantized module may have beside `weight` and `bias`.
PACKED_PARTS = (
    "qweight", "qzeros", "scales", "g_idx", "weight_packed", "weight_scale", "weight_shape", "weight_zero_point",
    "weight_g_idx", "weight_global_scale", "input_global_scale", "input_scale", "input_zero_point",
)  # fmt: skip


@dataclass(frozen=True)
class Part:
    """One tensor of a quantized module. Loaders take any of `dtypes`, and Quantkiln writes the first."""

    dtypes: tuple[str, ...]
    shape: tuple[int, ...]
    in_model_dtype: bool = False  # Quantkiln writes it in the model's own dtype instead.

    def fits(self, dtype: str, shape: tuple[int, ...]) -> bool:
        return dtype in self.dtypes and (shape == self.shape or (shape == () and self.shape == (1,)))

    def __str__(self) -> str:
        return f"{' or '.join(self.dtypes)} {list(self.shape)}"


@dataclass(frozen=True)
class Support:
    """Where vLLM runs a scheme. GPUs go by their compute capability. docs/schemes.md gives the evidence."""

    min_vllm: str
    runs_from: float
    native_from: float  # Below this, vLLM keeps the activations in 16 bits.
    runs_below: float = math.inf
    pads_since_vllm: str | None = None  # From this version on, the kernels pad a width that misses `kernel_tile`.
    head_since_vllm: str | None = "0.20"  # None means that vLLM cannot load `lm_head` in the scheme.
    float16: bool = True
    weights_only_since_vllm: str | None = None  # This is set where the fallback to 16-bit activations came later.

    def runs_on(self, capability: float) -> bool:
        return self.runs_from <= capability < self.runs_below

    def is_native_on(self, capability: float) -> bool:
        return self.runs_on(capability) and capability >= self.native_from


@dataclass(frozen=True)
class Multiples:
    """What a matrix's outputs and inputs must divide by."""

    rows: int = 1
    columns: int = 1


@dataclass(frozen=True)
class Scheme(ABC):
    """The fields cover other people's checkpoints too, since the audit reads those."""

    bits: int
    group_size: int | None = None  # So many columns share a scale. None means all of them.
    group_rows: int | None = 1  # So many rows share a scale. None means all of them.
    symmetric: bool = True
    reordered: bool = False  # A group index says which columns belong together.
    inputs: Inputs = "plain"

    format: ClassVar[str]
    title: ClassVar[str]
    container: ClassVar[Container] = "compressed-tensors"
    integer: ClassVar[bool]  # Otherwise the codes are floats: E2M1 at 4 bits, and E4M3 at 8.
    allowed_bits: ClassVar[tuple[int, ...]]
    strategies: ClassVar[tuple[str, ...]]  # These are compressed-tensors' names for ways to share scales.
    fixed_group_size: ClassVar[int | None] = None
    codes_part: ClassVar[str]
    scales_part: ClassVar[str] = "weight_scale"
    transposed: ClassVar[bool] = False  # The tensors are stored with inputs first.
    exponent_scales: ClassVar[bool] = False  # Each scale is a power of two, stored as its exponent plus 127.
    kernels: ClassVar[str]  # This pattern matches the names of vLLM's kernels for the scheme.

    @abstractmethod
    def weight_parts(self, rows: int, columns: int) -> dict[str, Part]:
        """The tensors that hold a module's weights, by the last part of their names."""

    @abstractmethod
    def support(self, experts: bool) -> Support: ...

    def multiples(self, experts: bool) -> Multiples:
        """The widths that a whole module needs."""
        return Multiples(self.group_rows or 1, self.group_size or 1)

    def split_multiples(self, experts: bool) -> Multiples:
        """The widths that each GPU's share of a module needs."""
        return self.multiples(experts)

    def kernel_tile(self, experts: bool) -> Multiples:
        """What a kernel that does not pad needs of each GPU's share of a module."""
        return Multiples()

    def misread_experts(self, inner: int) -> str | None:
        """How vLLM goes wrong, without an error, when each GPU holds this much of an expert's inner width."""
        return None

    def input_arguments(self) -> dict[str, Any]:
        """How activations are quantized, in compressed-tensors' terms."""
        return self.weight_arguments() | {"strategy": "token", "dynamic": True}

    def weight_arguments(self) -> dict[str, Any]:
        """How weights are quantized, in compressed-tensors' terms."""
        grouping: dict[str, Any] = {"strategy": "channel"}
        if self.group_rows != 1:
            grouping = {"strategy": "block", "block_structure": [self.group_rows, self.group_size]}
        elif self.group_size:
            grouping = {"strategy": self.strategies[0], "group_size": self.group_size}
        kind = "int" if self.integer else "float"
        return {"num_bits": self.bits, "type": kind, **grouping, "symmetric": self.symmetric, "dynamic": False}

    def config_group(self) -> dict[str, Any]:
        inputs = {"input_activations": self.input_arguments()} if self.quantizes_inputs else {}
        return {"weights": self.weight_arguments(), **inputs}

    def parts(self, rows: int, columns: int) -> dict[str, Part]:
        """Every tensor of a [rows, columns] module. Callers must not change the result, which is cached."""
        return _parts(self, rows, columns)

    def stored_bytes(self, rows: int, columns: int, model_dtype: str) -> int:
        return sum(
            math.prod(part.shape) * DTYPE_BYTES[model_dtype if part.in_model_dtype else part.dtypes[0]]
            for part in self.parts(rows, columns).values()
        )

    def scale_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        if self.group_rows is None:
            return (1,)
        return ceil_div(rows, self.group_rows), ceil_div(columns, self.group_size or columns)

    @property
    def quantizes_inputs(self) -> bool:
        return self.inputs != "plain"

    @property
    def input_part(self) -> str | None:
        """The tensor that holds the scale of the activations, when calibration has to find one."""
        if self.inputs in ("plain", "dynamic"):
            return None
        return "input_global_scale" if self.inputs == "global" else "input_scale"

    @property
    def arithmetic(self) -> str:
        return f"W{self.bits}A{self.bits if self.quantizes_inputs else 16}"

    @property
    def grouping(self) -> str:
        if self.group_rows != 1:
            return f"blocks of {self.group_rows} x {self.group_size}" if self.group_rows else "per tensor"
        return f"group {self.group_size}" if self.group_size else "per channel"

    @property
    def label(self) -> str:
        """Such as `FP8 W8A8`."""
        return f"{self.short_name} {self.arithmetic}"

    @property
    def short_name(self) -> str:
        return self.title

    def refusals(self) -> list[str]:
        """What vLLM does not load about this scheme."""
        return ["grouped activation ordering"] if self.reordered else []

    def __str__(self) -> str:
        return f"{self.format}, {self.bits} bits, {self.grouping}" + ("" if self.symmetric else ", asymmetric")


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@cache
def _parts(scheme: Scheme, rows: int, columns: int) -> dict[str, Part]:
    parts = scheme.weight_parts(rows, columns)
    if scheme.reordered and not scheme.transposed:
        parts["weight_g_idx"] = Part(("I32",), (columns,))
    if scheme.input_part:
        parts[scheme.input_part] = Part(("F32",) if scheme.inputs == "global" else FLOAT_DTYPES, (1,))
    if scheme.inputs == "static_asymmetric":
        parts["input_zero_point"] = Part(("I8", "I32"), (1,))
    return parts
