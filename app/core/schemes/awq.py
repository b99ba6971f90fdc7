"""AWQ (arXiv 2306.00978): the weights of large inputs are scaled up before rounding, so that they lose less."""

from typing import Literal

from pydantic import Field

from app.core.schemes.method import Algorithm, Situation, Solver, Treatment
from app.core.schemes.packed_int import GroupedMethod, PackedInt


class Awq(GroupedMethod):
    """4-bit integer weights with 16-bit activations, in compressed-tensors' format."""

    type: Literal["awq"]
    symmetric: bool | None = Field(default=None, title="Symmetric")
    """False gives each group a zero point. Unset: false."""
    algorithm: Solver | None = Field(default=None, title="Algorithm")
    """How the scaled weights are rounded. Unset: `rtn`, to nearest, as in the paper."""
    scale_search: bool = True
    """Clip each group where that lowers its error."""

    title = "AWQ"

    def treatment(self) -> Treatment:
        solver = self.algorithm or "rtn"
        algorithm = Algorithm(solver, scale_search=self.scale_search, act_order=solver == "gptq", smoothing="awq")
        return Treatment(PackedInt(4, self.group_size, symmetric=bool(self.symmetric)), algorithm)

    @property
    def label(self) -> str:
        return "AWQ 4-bit" + f" g{self.group_size}" * bool(self.group_size)

    def defaults(self, situation: Situation) -> dict[str, object]:
        return super().defaults(situation) | {"symmetric": False, "algorithm": "rtn"}


METHODS = (Awq,)
