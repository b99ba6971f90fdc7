"""GPTQ: the method, and the layout that AutoGPTQ gave it on disk."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from app.core.errors import Problem
from app.core.schemes.method import USE_STREAM, Algorithm, Situation, Treatment
from app.core.schemes.packed_int import GROUP_SIZES, GroupedMethod, PackedInt
from app.core.schemes.scheme import Part, Support, ceil_div

_STREAM_OPTIONS = ("qep", "scale_search", "act_order")
_LIBRARY_FORMATS = {"gptqmodel": "gptq", "llmcompressor": "compressed-tensors"}
_USUAL_QEP_ALPHA = 0.5


@dataclass(frozen=True)
class GptqInt(PackedInt):
    zero_offset: int = 1  # The format's first version stores each zero point less one.

    format = "gptq"
    container = "gptq"
    codes_part = "qweight"
    scales_part = "scales"
    transposed = True

    def weight_parts(self, rows: int, columns: int) -> dict[str, Part]:
        groups = ceil_div(columns, self.group_size or columns)
        return {
            "qweight": Part(("I32",), (self.words(columns), rows)),
            "qzeros": Part(("I32",), (groups, self.words(rows))),
            "scales": Part(("F16", "BF16", "F32"), (groups, rows)),
            "g_idx": Part(("I32",), (columns,)),
        }

    def support(self, experts: bool) -> Support:
        return Support("0.10", runs_from=7.5, native_from=7.5)

    def refusals(self) -> list[str]:
        refused = {
            "asymmetric GPTQ": not self.symmetric,
            f"GPTQ at {self.bits} bits": self.bits not in (4, 8),
            f"GPTQ in groups of {self.group_size}": self.group_size not in (None, *GROUP_SIZES),
        }
        return [*super().refusals(), *(what for what, applies in refused.items() if applies)]


class Gptq(GroupedMethod):
    """Integer weights with 16-bit activations. Each column's rounding error is made up for in the later ones."""

    type: Literal["gptq"] = "gptq"
    bits: Literal[4, 8] = Field(default=4, title="Bits")
    format: Literal["gptq", "compressed-tensors"] | None = None
    """How the integers are stored. Unset: `gptq`, unless the backend or the rest of the spec needs the other."""
    qep: bool | None = Field(default=None, title="QEP")
    """Make up for the error that earlier layers put into each input. Stream backend only; there, unset means on."""
    qep_alpha: float = Field(default=_USUAL_QEP_ALPHA, gt=0, le=1)
    """How much of that error QEP makes up for."""
    scale_search: bool | None = None
    """Clip each group where that lowers its error. Stream backend only; there, unset means on."""
    act_order: bool | None = None
    """Solve the busiest inputs first, keeping groups in place. Stream backend only; there, unset means on."""

    title = "GPTQ"

    def treatment(self) -> Treatment:
        layout = PackedInt if self.format == "compressed-tensors" else GptqInt
        alpha = self.qep_alpha if self.qep else 0
        algorithm = Algorithm("gptq", alpha, bool(self.scale_search), bool(self.act_order))
        return Treatment(layout(self.bits, self.group_size), algorithm)

    @property
    def name(self) -> str:
        return f"GPTQ-Int{self.bits}"

    @property
    def label(self) -> str:
        details = [f"g{self.group_size}" * bool(self.group_size), "QEP" * bool(self.qep)]
        return " ".join([f"GPTQ {self.bits}-bit", *filter(None, details)])

    def describe(self, has_experts: bool) -> str:
        storage = f"GPTQ, {self.bits} bits, group {self.group_size}, symmetric"
        return ", ".join([storage, *self.treatment().algorithm.refinements()])

    def defaults(self, situation: Situation) -> dict[str, object]:
        # All three options together are the best recipe in docs/backends.md.
        options = dict.fromkeys(_STREAM_OPTIONS, True) if situation.backend == "stream" else {"qep": False}
        return super().defaults(situation) | options | {"format": _LIBRARY_FORMATS.get(situation.backend, "gptq")}

    def obstacles(self, situation: Situation) -> Iterator[Problem]:
        backend, resolved = situation.backend, self.resolve(situation)
        if resolved.format != _LIBRARY_FORMATS.get(backend, resolved.format):
            message = f"{backend} writes only the {_LIBRARY_FORMATS[backend]} format."
            yield Problem(code="backend_mismatch", message=message, hint="Remove method.format.", field="format")
        if backend != "stream":
            asked = {"qep": self.qep or None, "scale_search": self.scale_search, "act_order": self.act_order}
            for option in (option for option, value in asked.items() if value is not None):
                message = f"method.{option} needs the stream backend; {backend} would ignore it."
                yield Problem(
                    code="backend_mismatch", message=message, hint=f"Remove it. Or: {USE_STREAM}", field=option
                )
        if not resolved.qep and self.qep_alpha != _USUAL_QEP_ALPHA:
            message = "qep_alpha has no effect while qep is off."
            yield Problem(
                code="option_unused", message=message, hint="Set qep to true, or remove it.", field="qep_alpha"
            )

    def notes(self) -> dict[str, Any]:
        notes = self.model_dump(include=set(_STREAM_OPTIONS), exclude_none=True)
        return notes | ({"qep_alpha": self.qep_alpha} if self.qep else {})


SCHEMES = (GptqInt,)
METHODS = (Gptq,)
