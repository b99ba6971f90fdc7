"""Integer weights in groups, packed into 32-bit words as compressed-tensors stores them. Activations keep 16 bits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from app.core.dtypes import FLOAT_DTYPES
from app.core.errors import Problem
from app.core.schemes.method import Method, Situation
from app.core.schemes.scheme import Multiples, Part, Scheme, Support, ceil_div

GROUP_SIZES = (128, 64, 32)


@dataclass(frozen=True)
class PackedInt(Scheme):
    format = "pack-quantized"
    title = "INT"
    integer = True
    allowed_bits = tuple(range(2, 9))
    strategies = ("group", "channel")
    codes_part = "weight_packed"
    kernels = r"^(Machete|Marlin|Conch|Exllama|Humming|Reference)LinearKernel|W4A16LinearKernel|WNA16|w=u?int4"

    def weight_parts(self, rows: int, columns: int) -> dict[str, Part]:
        scales = self.scale_shape(rows, columns)
        parts = {
            "weight_packed": Part(("I32",), (rows, self.words(columns))),
            "weight_scale": Part(FLOAT_DTYPES, scales, in_model_dtype=True),
            "weight_shape": Part(("I64", "I32"), (2,)),
        }
        if not self.symmetric:
            parts["weight_zero_point"] = Part(("I32",), (self.words(rows), scales[1]))
        return parts

    def words(self, codes: int) -> int:
        return ceil_div(codes * self.bits, 32)

    def support(self, experts: bool) -> Support:
        since = "0.23" if experts and not self.symmetric else "0.10"
        return Support(since, runs_from=7.5, native_from=7.5, pads_since_vllm="0.25" if experts else "0.24")

    def multiples(self, experts: bool) -> Multiples:
        return Multiples(32, self.group_size or 1)

    def split_multiples(self, experts: bool) -> Multiples:
        return Multiples(32 // self.bits, self.group_size or 1)  # A word of zero points cannot be split.

    def kernel_tile(self, experts: bool) -> Multiples:
        return Multiples(64, 64 if experts else 128)

    def misread_experts(self, inner: int) -> str | None:
        # vLLM 0.35 goes by this width, and not by the hidden size, when it orders the scales of gate and up.
        return "vLLM's Marlin kernel mixes up the scales of gate and up" if inner == self.group_size else None

    @property
    def short_name(self) -> str:
        return f"INT{self.bits}"


class GroupedMethod(Method):
    """A method whose integers share a scale in groups of columns."""

    group_size: Literal[32, 64, 128] | None = Field(default=None, title="Group size")
    """Input columns that share a scale. Unset: the largest that divides every width."""

    def defaults(self, situation: Situation) -> dict[str, object]:
        fitting = (size for size in GROUP_SIZES if all(width % size == 0 for width in situation.input_widths))
        return {"group_size": next(fitting, GROUP_SIZES[0])}

    def cautions(self, situation: Situation) -> Iterator[Problem]:
        if self.group_size is None and (size := self.resolve(situation).group_size) != GROUP_SIZES[0]:
            yield Problem(
                code="group_size_lowered",
                message=f"The usual group size of 128 does not divide this model's widths, so {size} is used.",
                hint=f"Set group_size to {size} to say so.",
                field="group_size",
            )

    def finer_variants(self) -> Iterator[tuple[str, object]]:
        return (("group_size", size) for size in GROUP_SIZES if size < (self.group_size or GROUP_SIZES[0]))


SCHEMES = (PackedInt,)
