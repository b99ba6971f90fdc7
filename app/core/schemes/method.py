"""A method is what a spec asks for. It stands for a scheme, and an algorithm that chooses the scheme's codes."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, get_args

from app.core.backends import Backend
from app.core.errors import Problem
from app.core.fields import Section
from app.core.schemes.scheme import Scheme

Solver = Literal["rtn", "gptq"]


@dataclass(frozen=True)
class Algorithm:
    """How a module's codes are chosen. Every algorithm works on every scheme."""

    solver: Solver = "rtn"
    qep_alpha: float = 0  # QEP makes up for this share of the error in the inputs. Zero turns it off.
    scale_search: bool = False
    act_order: bool = False
    all_experts: bool = True  # Activation ranges come from sending every token through every expert.
    smoothing: Literal["smoothquant", "awq"] | None = None  # This first moves the inputs' outliers into the weights.
    smoothing_strength: float = 0  # SmoothQuant moves this share of them. AWQ searches for its own.

    @property
    def needs_hessian(self) -> bool:
        return self.solver == "gptq" or self.scale_search

    @property
    def learns_from_data(self) -> bool:
        return self.needs_hessian or self.smoothing is not None

    def refinements(self) -> list[str]:
        used = {
            f"SmoothQuant (strength {self.smoothing_strength:g})": self.smoothing == "smoothquant",
            "AWQ scaling": self.smoothing == "awq",
            f"QEP (alpha {self.qep_alpha:g})": self.qep_alpha,
            "scale search": self.scale_search,
            "static activation ordering": self.act_order,
        }
        return [name for name, is_on in used.items() if is_on]


FULL_GPTQ = Algorithm("gptq", qep_alpha=0.5, scale_search=True, act_order=True)


@dataclass(frozen=True)
class Treatment:
    scheme: Scheme
    algorithm: Algorithm

    @property
    def needs_calibration(self) -> bool:
        return self.algorithm.learns_from_data or self.scheme.input_part is not None


@dataclass(frozen=True)
class Situation:
    """What the plan knows when it settles a method's open choices."""

    backend: Backend
    input_widths: frozenset[int] = frozenset()  # These are the widths of the modules that get the method.
    has_experts: bool = False
    shares_config: bool = False  # The checkpoint has rules or KV scales, which only compressed-tensors can describe.
    way_to_stream: str = "Use backend: auto."  # This hint says how to get what only the stream backend does.


class Method(Section):
    """Problems name fields from the method's own root, as in `group_size`. The plan says where the method stands."""

    type: str

    title: ClassVar[str]
    # Fields that are newer than the method, each with the value that builds had before it. See `identity`.
    later_fields: ClassVar[dict[str, object]] = {}

    @classmethod
    def kind(cls) -> str:
        """The value of `type` that selects this method."""
        return str(get_args(cls.model_fields["type"].annotation)[0])

    @abstractmethod
    def treatment(self) -> Treatment: ...

    @property
    def name(self) -> str:
        """What follows the model's name in a checkpoint's, such as `GPTQ-Int4`."""
        return self.title

    @property
    def label(self) -> str:
        """A few words for lists and headings. It must not depend on the plan having resolved the method."""
        return self.title

    @property
    def needs_calibration(self) -> bool:
        return self.resolve(Situation("stream")).treatment().needs_calibration

    def describe(self, has_experts: bool) -> str:
        """The whole recipe, for the model card."""
        treatment = self.treatment()
        solver = "GPTQ" if treatment.algorithm.solver == "gptq" else "rounded to nearest"
        scheme = [treatment.scheme.label, treatment.scheme.grouping, *["asymmetric"] * (not treatment.scheme.symmetric)]
        return ", ".join([*scheme, solver, *treatment.algorithm.refinements()])

    def resolve(self, situation: Situation) -> Self:
        """The same method with nothing left open."""
        return self.model_copy(update=self.defaults(situation) | self.model_dump(exclude_none=True))

    def defaults(self, situation: Situation) -> dict[str, object]:
        return {}

    def obstacles(self, situation: Situation) -> Iterator[Problem]:
        """Why the method cannot be carried out as it is asked for."""
        return self.needs_stream(situation, self.title)

    @staticmethod
    def needs_stream(situation: Situation, what: str) -> Iterator[Problem]:
        if situation.backend != "stream":
            message = f"Only the stream backend makes {what}."
            yield Problem(code="backend_mismatch", message=message, hint=situation.way_to_stream)

    def cautions(self, situation: Situation) -> Iterator[Problem]:
        return iter(())

    def finer_variants(self) -> Iterator[tuple[str, object]]:
        """Fields and values that would fit more widths, the smallest change first."""
        return iter(())

    def notes(self) -> dict[str, Any]:
        """What the checkpoint's config records, so that an audit knows how far the weights were meant to move."""
        algorithm = self.treatment().algorithm
        notes = {"algorithm": algorithm.solver, "qep": algorithm.qep_alpha > 0, "qep_alpha": algorithm.qep_alpha}
        notes |= {"scale_search": algorithm.scale_search, "act_order": algorithm.act_order}
        return {name: value for name, value in notes.items() if value}

    def identity(self) -> dict[str, Any]:
        """The fields that tell builds apart. Adding a field does not change it, so stored builds stay reusable."""
        fields = self.model_dump(mode="json")
        return {name: value for name, value in fields.items() if not self._is_as_before(name, value)}

    def _is_as_before(self, name: str, value: object) -> bool:
        return name in self.later_fields and value in (None, self.later_fields[name])
