"""Where each source tensor stands in the saved checkpoint."""

from dataclasses import dataclass
from enum import StrEnum

from app.core.model.anatomy import Anatomy, Role
from app.core.spec.recipe import SaveFormat

TEXT_PREFIX = "model."
WRAPPED_PREFIX = "model.language_model."


class Namespace(StrEnum):
    SOURCE = "source"  # The source's own names.
    TEXT = "text"  # The language model alone, as `model.layers.*`.
    WRAPPED = "wrapped"  # `model.language_model.*`, beside the vision tower.


def namespace_for(source: Anatomy, save_format: SaveFormat, text_only: bool) -> Namespace:
    if save_format == "full_wrapper":
        return Namespace.WRAPPED
    return Namespace.TEXT if text_only and source.composite else Namespace.SOURCE


@dataclass(frozen=True)
class Naming:
    source: Anatomy
    namespace: Namespace

    def keeps(self, role: Role) -> bool:
        return self.namespace is not Namespace.TEXT or role not in (Role.VISION, Role.MTP)

    def rename(self, name: str, role: Role) -> str:
        """The saved name of a source tensor or module."""
        if self.namespace is Namespace.SOURCE or role in (Role.VISION, Role.MTP):
            return name
        if role is Role.LM_HEAD:
            return name[max(name.find("lm_head"), 0) :]
        if not name.startswith(self.source.language_prefix):
            return name
        prefix = TEXT_PREFIX if self.namespace is Namespace.TEXT else WRAPPED_PREFIX
        return prefix + name.removeprefix(self.source.language_prefix)
