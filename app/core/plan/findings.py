"""Collects all that is wrong with a spec, so that it is reported at once."""

from dataclasses import dataclass, field

from app.core.errors import Problem


@dataclass
class Findings:
    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    def refuse(self, code: str, at: str | None, message: str, hint: str) -> None:
        self.problems.append(Problem(code=code, message=message, hint=hint, field=at))

    def warn(self, code: str, at: str | None, message: str, hint: str) -> None:
        self.warnings.append(Problem(code=code, message=message, hint=hint, field=at))


def within(parent: str, problem: Problem) -> Problem:
    """A method's problem, with its field named from the root of the spec."""
    return problem.model_copy(update={"field": f"{parent}.{problem.field}"})
