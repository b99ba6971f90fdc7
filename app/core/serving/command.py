"""A `vllm serve` command in which every part has a reason."""

import shlex
from collections.abc import Mapping

from pydantic import BaseModel


class Setting(BaseModel):
    """A flag or an environment variable."""

    name: str
    value: str | None = None
    reason: str

    @property
    def words(self) -> list[str]:
        return [self.name] if self.value is None else [self.name, self.value]

    def render(self) -> str:
        return shlex.join(self.words) if self.name.startswith("-") else f"{self.name}={shlex.quote(self.value or '')}"


class Difference(BaseModel):
    """Where the tested command departs from the published one. Null: that side lacks the setting."""

    name: str
    published: str | None
    tested: str | None
    reason: str


class ServeCommand(BaseModel):
    model: str
    flags: list[Setting]
    variables: list[Setting]
    min_vllm: str | None  # None means that it is not known.
    packages: list[str] = []  # These must be installed beside vLLM.
    notes: list[str] = []

    @property
    def arguments(self) -> list[str]:
        """What follows `vllm`."""
        return ["serve", self.model, *(word for flag in self.flags for word in flag.words)]

    @property
    def environment(self) -> dict[str, str]:
        return {variable.name: variable.value or "" for variable in self.variables}

    def render(self, multiline: bool = False) -> str:
        """The command as a POSIX shell reads it."""
        start = [*(variable.render() for variable in self.variables), "vllm", "serve", shlex.quote(self.model)]
        return (" \\\n  " if multiline else " ").join([" ".join(start), *(flag.render() for flag in self.flags)])

    def differences_from(self, published: "ServeCommand", reasons: Mapping[str, str]) -> list[Difference]:
        """`reasons` says, by name, why a published setting is absent here."""
        ours, theirs = ({part.name: part for part in (*side.flags, *side.variables)} for side in (self, published))
        shown, theirs_shown = ({name: part.render() for name, part in side.items()} for side in (ours, theirs))
        return [
            Difference(
                name=name,
                published=theirs_shown.get(name),
                tested=shown.get(name),
                reason=ours[name].reason if name in ours else reasons[name],
            )
            for name in theirs | ours
            if shown.get(name) != theirs_shown.get(name)
        ]
