"""The kernels that vLLM's log names, and the arithmetic that they prove."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from app.core.assignment import Assignment, Group
from app.core.schemes import Scheme

WEIGHTS_ONLY = "weights only"
EMULATED = "emulated"

# vLLM 0.35 prints a table, with rows such as `moe | 48 | TritonExperts [w=float8_e4m3fn, a=float8_e4m3fn] | names`.
_TABLE_ROW = re.compile(
    r"\b(?P<kind>linear|moe) +\| +(?P<layers>\d+) \| (?!unquantized)(?P<name>\w+)(?: \[(?P<context>[^\]]*)\])? *\|"
)
# Up to 0.32, each choice has a line of its own.
_LINEAR_LINE = re.compile(
    r"(?:Using|Selected) (?P<name>\w+) for (?P<context>\w*GPTQ\w*LinearMethod|CompressedTensors\w+|\w+FP4 GEMM)"
)
_EXPERT_LINES = (
    re.compile(r"Using '?(?P<name>\w+)'? (?P<context>NvFp4|WNA16|Fp8|Int8|MxFp4|Mxfp4) MoE backend"),
    re.compile(r"Using CompressedTensors(?P<context>WNA16)(?P<name>Marlin)MoEMethod"),
    re.compile(r"Falling back to (?P<name>Moe (?P<context>WNA16)) kernels"),
)
_QUANTIZES_INPUTS = re.compile(
    r"^(?!.*A16).*(?:cutlass|flashinfer|fbgemm|b12x|deep_?gemm|triton|torch|emulation)", re.I
)
_INPUT_TYPE = re.compile(r"\ba=(\w+)")


@dataclass(frozen=True)
class Kernel:
    name: str
    context: str = ""  # The log says this beside the name: the scheme's class, or the types of weights and inputs.
    for_experts: bool = False
    layers: int | None = None  # It runs so many layers. Only the table says.

    @property
    def quantizes_inputs(self) -> bool:
        """A kernel that is not known to do so counts as one that does not."""
        if stated := _INPUT_TYPE.search(self.context):
            return stated[1] != "none"
        return bool(_QUANTIZES_INPUTS.search(self.name))

    def is_for(self, scheme: Scheme) -> bool:
        return bool(re.search(scheme.kernels, f"{self.name} {self.context}"))


def kernels_in(log: str) -> list[Kernel]:
    found = [
        Kernel(row["name"], row["context"] or "", row["kind"] == "moe", int(row["layers"]))
        for row in _TABLE_ROW.finditer(log)
    ]
    if not found:
        found = [Kernel(line["name"], line["context"]) for line in _LINEAR_LINE.finditer(log)]
        lines = (line for pattern in _EXPERT_LINES for line in pattern.finditer(log))
        found += [Kernel(f"{line['name']} experts", line["context"], for_experts=True) for line in lines]
    return list({(kernel.name.lower(), kernel.context): kernel for kernel in found}.values())


def arithmetic_verified(assignment: Assignment, kernels: Sequence[Kernel]) -> str:
    """Such as `W8A8`, or for several schemes `FP8 W8A8 + NVFP4 weights only`."""
    schemes = assignment.schemes
    if len(schemes) == 1:
        return _arithmetic_of(schemes[0], kernels)
    # A kernel that no scheme claims is held against each that it may have run, so that it cannot flatter any.
    unclaimed = [kernel for kernel in kernels if not any(map(kernel.is_for, schemes))]
    each = []
    for group in assignment.groups:
        scheme = group.method.treatment().scheme
        own = [kernel for kernel in kernels if kernel in unclaimed or kernel.is_for(scheme)]
        own = [kernel for kernel in own if _layers_for(group, kernel) and not _is_explained(kernel, assignment)]
        each.append(f"{scheme.short_name} {_arithmetic_of(scheme, own)}")
    return " + ".join(dict.fromkeys(each))


def is_in_full(verified: str) -> bool:
    """Whether everything ran with the arithmetic that the checkpoint is meant for."""
    return WEIGHTS_ONLY not in verified and EMULATED not in verified


def _arithmetic_of(scheme: Scheme, kernels: Sequence[Kernel]) -> str:
    if not scheme.quantizes_inputs:
        return scheme.arithmetic
    if not kernels or not all(kernel.quantizes_inputs for kernel in kernels):
        return WEIGHTS_ONLY
    emulated = any("emulation" in kernel.name.lower() for kernel in kernels)
    return f"{scheme.arithmetic}, {EMULATED}" if emulated else scheme.arithmetic


def _layers_for(group: Group, kernel: Kernel) -> int:
    return sum(layer.endswith(".experts") == kernel.for_experts for layer in group.layers or ())


def _is_explained(kernel: Kernel, assignment: Assignment) -> bool:
    """Whether it keeps 16-bit activations in no more layers than were meant to have them."""
    meant = sum(
        _layers_for(group, kernel)
        for group, treatment in zip(assignment.groups, assignment.treatments, strict=True)
        if not treatment.scheme.quantizes_inputs and kernel.is_for(treatment.scheme)
    )
    return not kernel.quantizes_inputs and kernel.layers is not None and kernel.layers <= meant
