"""Values as pages show them. Only `prose` and `markdown` yield markup, and both escape their input first."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from pathlib import PurePosixPath
from typing import Any

import yaml
from markdown_it import MarkdownIt
from markupsafe import Markup, escape

from app.core.spec import Spec
from app.core.text import format_bytes
from app.db.base import utcnow

_CODE_SPAN = re.compile(r"`([^`]+)`")
_FRONT_MATTER = re.compile(r"\A---\n.*?\n---\n", re.DOTALL)
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table").disable("image")


class _SpecDumper(yaml.SafeDumper):
    """Specs are read as YAML 1.2, where `1e3` and `089` are numbers. As text they need quotes, which PyYAML omits."""


_SpecDumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9.]+([eE][-+]?[0-9]+)?$"), None)


def prose(message: str) -> Markup:
    """What stands between backticks is shown as code."""
    return Markup(_CODE_SPAN.sub(r"<code>\1</code>", str(escape(message))))


def markdown(card: str) -> Markup:
    return Markup(_MARKDOWN.render(_FRONT_MATTER.sub("", card)))


def terminal_text(log: str) -> str:
    """Without colour codes, and with only the last state of a line that redraws itself."""
    lines = _TERMINAL_CODE.sub("", log).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def model_name(model: str) -> str:
    """The last part of a Hub id or a folder. A folder in the Hub's cache goes by its repository."""
    parts = PurePosixPath(model).parts
    if len(parts) > 2 and parts[-2] == "snapshots":
        return parts[-3].rpartition("--")[2]
    return parts[-1] if parts else model


def spec_fields(spec: Spec) -> dict[str, Any]:
    """The shortest document that gives the same spec, but for the method, which is always named."""
    fields = spec.model_dump(mode="json", exclude_defaults=True)
    fields["method"] = {"type": spec.method.type, **fields.get("method", {})}
    for rule, written in zip(spec.rules, fields.get("rules", ()), strict=True):
        written["method"] = {"type": rule.method.type, **written["method"]}
    return {name: fields[name] for name in Spec.model_fields if name in fields}


def as_yaml(fields: dict[str, Any]) -> str:
    return yaml.dump(fields, Dumper=_SpecDumper, sort_keys=False, allow_unicode=True, width=100) if fields else ""


def as_json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def compact(count: float) -> str:
    for unit, size in (("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= size:
            return f"{count / size:.1f}".removesuffix(".0") + unit
    return f"{count:g}"


def number(value: float, places: int | None = None) -> str:
    if places is None:
        places = 0 if isinstance(value, int) or value >= 100 else 1
    return f"{value:,.{places}f}"


def percent(share: float, places: int = 1) -> str:
    return f"{share:.{places}%}"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def elapsed(start: datetime, end: datetime | None = None) -> str:
    return duration(max(((end or utcnow()) - start).total_seconds(), 0))


def relative(moment: datetime) -> str:
    seconds = (utcnow() - moment).total_seconds()
    if abs(seconds) >= 14 * 86_400:
        return f"{moment:%Y-%m-%d}"
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if abs(seconds) >= size:
            amount = f"{abs(seconds) // size:.0f} {unit}"
            return f"{amount} ago" if seconds > 0 else f"in {amount}"
    return "just now" if seconds > -1 else f"in {-seconds:.0f} s"


_FORMATS: list[Callable[..., object]] = [
    prose, markdown, terminal_text, model_name, spec_fields, as_yaml, as_json, compact, number, percent,
    duration, elapsed, relative,
]  # fmt: skip
FILTERS = {function.__name__: function for function in _FORMATS} | {"bytes": format_bytes}
