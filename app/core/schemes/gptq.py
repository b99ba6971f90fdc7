"""GPTQ: the method, and the layout that AutoGPTQ gave it on disk."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field

from app.core.errors import Problem
from app.core.schemes.method import Algorithm, Situation, Treatment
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
        # Older GPUs than Marlin needs run this layout through the ExLlama and Triton kernels.
        oldest = 7.0 if experts else 6.0
        return replace(super().support(experts), runs_from=oldest, native_from=oldest)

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
    symmetric: bool | None = Field(default=None, title="Symmetric")
    """False gives each group a zero point, and implies `format: compressed-tensors`. Unset: true."""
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
    later_fields = {"symmetric": True}

    def treatment(self) -> Treatment:
        layout = PackedInt if self.format == "compressed-tensors" else GptqInt
        alpha = self.qep_alpha if self.qep else 0
        algorithm = Algorithm("gptq", alpha, bool(self.scale_search), bool(self.act_order))
        return Treatment(layout(self.bits, self.group_size, symmetric=self.symmetric is not False), algorithm)

    @property
    def name(self) -> str:
        return f"GPTQ-Int{self.bits}"

    @property
    def label(self) -> str:
        details = [
            f"g{self.group_size}" * bool(self.group_size),
            "asymmetric" * (self.symmetric is False),
            "QEP" * bool(self.qep),
        ]
        return " ".join([f"GPTQ {self.bits}-bit", *filter(None, details)])

    def describe(self, has_experts: bool) -> str:
        symmetry = "asymmetric" if self.symmetric is False else "symmetric"
        storage = f"GPTQ, {self.bits} bits, group {self.group_size}, {symmetry}"
        return ", ".join([storage, *self.treatment().algorithm.refinements()])

    def defaults(self, situation: Situation) -> dict[str, object]:
        # All three options together are the best recipe in docs/backends.md.
        options = dict.fromkeys(_STREAM_OPTIONS, True) if situation.backend == "stream" else {"qep": False}
        stored_as = "compressed-tensors" if self._outgrows_gptq_format(situation) else "gptq"
        stored_as = _LIBRARY_FORMATS.get(situation.backend, stored_as)
        return super().defaults(situation) | options | {"format": stored_as, "symmetric": True}

    def obstacles(self, situation: Situation) -> Iterator[Problem]:
        def problem(code: str, field: str, message: str, hint: str) -> Problem:
            return Problem(code=code, message=message, hint=hint, field=field)

        backend, resolved = situation.backend, self.resolve(situation)
        if resolved.format != _LIBRARY_FORMATS.get(backend, resolved.format):
            message = f"{backend} writes only the {_LIBRARY_FORMATS[backend]} format."
            yield problem("backend_mismatch", "format", message, "Remove method.format.")
        elif self.format == "gptq" and self._outgrows_gptq_format(situation):
            message = "In the gptq format, vLLM loads neither asymmetric weights, nor other schemes, nor KV scales."
            yield problem("format_mismatch", "format", message, "Remove `format`, or set it to compressed-tensors.")
        if backend == "gptqmodel" and self.symmetric is False:
            message = "gptqmodel writes only the gptq format, in which vLLM loads no asymmetric weights."
            yield problem("backend_mismatch", "symmetric", message, "Use backend: auto.")
        if self.symmetric is False and self.bits != 4:
            message = "vLLM's Marlin kernels take zero points only at 4 bits."
            yield problem("scheme_unsupported", "symmetric", message, "Remove `symmetric`: 8 bits gain little by it.")
        if backend != "stream":
            asked = {"qep": self.qep or None, "scale_search": self.scale_search, "act_order": self.act_order}
            for option in (option for option, value in asked.items() if value is not None):
                message = f"method.{option} needs the stream backend; {backend} would ignore it."
                yield problem("backend_mismatch", option, message, f"Remove it. {situation.way_to_stream}")
        if not resolved.qep and self.qep_alpha != _USUAL_QEP_ALPHA:
            message = "qep_alpha has no effect while qep is off."
            yield problem("option_unused", "qep_alpha", message, "Set qep to true, or remove it.")

    def _outgrows_gptq_format(self, situation: Situation) -> bool:
        return situation.shares_config or self.symmetric is False

    def notes(self) -> dict[str, Any]:
        notes = self.model_dump(include=set(_STREAM_OPTIONS), exclude_none=True)
        return notes | ({"qep_alpha": self.qep_alpha} if self.qep else {})


SCHEMES = (GptqInt,)
METHODS = (Gptq,)
