"""A model that has been found, pinned and read."""

import re
from dataclasses import dataclass

import yaml

from app.core.fields import Record
from app.core.model.files import ModelFiles, ReadStart
from app.core.model.templates import chat_templates

_FRONT_MATTER = re.compile(r"\ufeff?\s*---\r?\n(.*?)\r?\n---", re.DOTALL)
_CARD_BYTES = 64 * 1024


class ModelRef(Record):
    id: str
    """A Hub id or an absolute folder path."""
    commit: str | None = None
    """The pinned commit of a Hub model."""
    fingerprint: str
    """Changes whenever the model does: the commit, or a digest of a folder's names, sizes and times."""
    license: str | None = None
    """The licence that the model card states. Null when it states none."""


@dataclass(frozen=True)
class LocatedModel:
    ref: ModelRef
    files: ModelFiles
    chat_template: str = ""  # This is the text of all its templates, joined.


def template_text(files: ModelFiles, read_start: ReadStart) -> str:
    return "\n".join(text for texts in chat_templates(files.side_files, read_start).values() for text in sorted(texts))


def license_in_card(read_start: ReadStart) -> str | None:
    front_matter = _FRONT_MATTER.match(read_start("README.md", _CARD_BYTES).decode(errors="replace"))
    try:
        return license_of(yaml.safe_load(front_matter[1])) if front_matter else None
    except (yaml.YAMLError, RecursionError, ValueError):
        return None


def license_of(card_data: object) -> str | None:
    stated = card_data.get("license") if isinstance(card_data, dict) else None
    if isinstance(stated, list) and stated:
        stated = stated[0]
    return stated if isinstance(stated, str) else None
