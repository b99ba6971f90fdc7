"""Markdown in which outside text stays text. All that a spec, a model or a log can influence goes through here."""

import re
from collections.abc import Iterable, Mapping, Sequence

_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
# Inline markup, what GitHub's dialect turns into links, and what would start a block at the head of a list item.
_MARKUP = re.compile(r"[\\`*\[\]~$@<>&]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[#+=-]", re.IGNORECASE)
_CODE_SPAN = re.compile(r"`([^`]+)`")


def text(value: object) -> str:
    """One line of prose. What stands between backticks, as in Quantkiln's own messages, is shown as code."""
    parts = _CODE_SPAN.split(_one_line(value))
    # Two spans with nothing between them would fuse into one unclosed run of backticks.
    return "".join(code(part) if index % 2 else _escape(part) for index, part in enumerate(parts)).replace("``", "` `")


def code(value: object) -> str:
    # A backslash before the table's own escape of `|` would end the cell, and the span with it.
    line = _one_line(value).replace("`", "'").replace("\\|", "\\ |")
    return f"`{line}`" if line else ""


def fenced(language: str, content: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{fence}{language}\n{content.rstrip()}\n{fence}"


def bullets(items: Iterable[str]) -> str:
    # An item that starts with `1.` would open a list of its own.
    return "\n".join("- " + re.sub(r"^(\d+)([.)])", r"\1\\\2", item) for item in items)


def table(rows: Sequence[Mapping[str, str | None]]) -> str:
    """Cells are Markdown already. A column that is empty in every row is left out."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)] if rows else []
    return _grid(columns, [[row[name] or "" for name in columns] for row in rows]) if columns else ""


def facts(values: Mapping[str, str | None]) -> str:
    """A table of names and values, without the values that are not known."""
    return _grid(["", ""], [[name, value] for name, value in values.items() if value])


def section(title: str, *blocks: str | None, level: int = 2) -> str:
    return "\n\n".join([f"{'#' * level} {title}", *filter(None, blocks)])


def _grid(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _one_line(value: object) -> str:
    return " ".join("".join(character if character.isprintable() else " " for character in str(value)).split())


def _escape(prose: str) -> str:
    return _MARKUP.sub(lambda mark: _ENTITIES.get(mark[0], "\\" + mark[0]), prose)
