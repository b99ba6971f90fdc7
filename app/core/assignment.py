"""Which method each fused layer gets. The planner writes this once, and every later step reads only this."""

from collections.abc import Iterable

from app.core.fields import Record
from app.core.schemes import AnyMethod, Scheme, Treatment, kv_cache
from app.core.schemes.kv_cache import KvCache
from app.core.schemes.scheme import Container


def format_of(schemes: Iterable[Scheme]) -> str:
    """The format of a checkpoint that holds these schemes."""
    formats = {scheme.format for scheme in schemes}
    return formats.pop() if len(formats) == 1 else "mixed-precision"


class Group(Record):
    method: AnyMethod
    """The method, with its defaults resolved."""
    layers: list[str] | None = None
    """The layers that vLLM builds, in the source's names: `qkv_proj` for q, k and v, and `experts` for all of a
    block's experts. Null in a plan from before assignments, where it means all that the spec's `modules` selects."""


class Assignment(Record):
    groups: list[Group] = []
    """A uniform build has one."""
    kv_cache: KvCache | None = None

    @property
    def treatments(self) -> list[Treatment]:
        return [group.method.treatment() for group in self.groups]

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(treatment.scheme for treatment in self.treatments))

    @property
    def format(self) -> str:
        return format_of(self.schemes)

    @property
    def container(self) -> Container:
        """The kind of `quantization_config`. The plan allows a checkpoint only one."""
        return self.schemes[0].container

    @property
    def needs_calibration(self) -> bool:
        return bool(self.kv_cache) or any(treatment.needs_calibration for treatment in self.treatments)

    @property
    def name(self) -> str:
        """What follows the model's name in the checkpoint's."""
        return "-".join(dict.fromkeys(group.method.name for group in self.groups))

    @property
    def label(self) -> str:
        methods = " + ".join(dict.fromkeys(group.method.label for group in self.groups))
        return f"{methods}, {kv_cache.LABEL}" if self.kv_cache else methods
