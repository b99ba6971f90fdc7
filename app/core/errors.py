"""Every refusal and failure is a `Problem`: a stable code, the cause, and the fix."""

from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, Field


class Problem(BaseModel):
    model_config = ConfigDict(frozen=True)

    code: str = Field(description="Stable name of the kind of problem.", examples=["group_size_mismatch"])
    message: str = Field(description="What is wrong.")
    hint: str = Field(description="What to do about it.")
    field: str | None = Field(default=None, description="The spec field at fault.", examples=["method.group_size"])


class QuantkilnError(Exception):
    """An expected failure, fit to show to the user as it is."""

    def __init__(self, code: str, message: str, hint: str, field: str | None = None) -> None:
        super().__init__(message)
        self.problem = Problem(code=code, message=message, hint=hint, field=field)

    @property
    def problems(self) -> list[Problem]:
        return [self.problem]


class InvalidSpecError(QuantkilnError):
    """A spec that cannot be built, with every reason at once."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        first = problems[0]
        super().__init__(first.code, first.message, first.hint, first.field)
        self._problems = list(problems)

    @property
    def problems(self) -> list[Problem]:
        return self._problems
