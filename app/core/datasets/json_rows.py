"""Rows of JSON Lines and of JSON documents, read a piece at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from app.core.datasets.limits import MAX_ROW_CHARACTERS, dataset_error, row_too_large
from app.core.datasets.rows import Row, names_a_sample, names_known_columns
from app.core.datasets.samples import is_message
from app.core.encoding import FENCE
from app.core.errors import QuantkilnError

_CHUNK_CHARACTERS = 2**20
# Between rows, a comma too many or too few, a comment and a Markdown fence cannot change what is meant.
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff\x1a]+|(?:#|//|```)[^\n]*(?:\n|\Z))*+")
_OPENING = re.compile(r"""\{\s*(?:["'][^\n]*?["']\s*:|\})|\[\s*(?:\{|\[\s*\{|"|\]\s*\Z)""")
_STRING_LINE = re.compile(r'"(?:[^"\\]|\\["\\/bfnrtu])*+"')
_ARRAY_OF_ROWS = re.compile(r'\[(?!\s*\{\s*"(?:role|from|content|value)"\s*:)', re.IGNORECASE)


def looks_like_json(head: str, named_json: bool) -> bool:
    lines = [line.strip() for line in head[_skip(head, 0) :].split("\n")[:8] if line.strip()]
    if _OPENING.match(head, _skip(head, 0)):
        return True
    if not lines or names_a_sample(lines[0].strip('"')):
        return False
    if all(_STRING_LINE.fullmatch(line) or FENCE.fullmatch(line) for line in lines):
        return True
    # An object below a title is still JSON, so that the title is reported and the markup is not taken for prose.
    below_title = list(itertools.dropwhile(lambda line: not line.startswith('{"'), lines))
    if len(below_title) > 1 and all(line.startswith('{"') for line in below_title):
        return True
    return named_json and (bool(_STRING_LINE.fullmatch(lines[0])) or any(line[0] in "{[" for line in lines))


def read_json_rows(text: TextIO, column: str | None) -> Iterator[Row]:
    reader = _Reader(text)
    first = True
    while reader.peek():
        if reader.starts_array_of_rows():
            reader.advance()
            while (character := reader.peek()) != "]":
                if not character:
                    raise _invalid(reader.line, "the file ends before its array is closed")
                yield f"line {reader.line:,}", reader.value()
            reader.advance()
        else:
            place, value = f"line {reader.line:,}", reader.value()
            if first and not reader.peek() and (rows := _rows_inside(value, column)) is not None:
                yield from ((f"row {number:,}", row) for number, row in enumerate(rows, start=1))
            else:
                yield place, value
        first = False


def _rows_inside(document: Any, column: str | None) -> list[Any] | None:
    """The rows of a document that wraps them, as `{"data": [...]}` or column by column as pandas does."""
    if not isinstance(document, dict) or not document:
        return None
    if all(isinstance(cells, dict) and cells and all(map(str.isdigit, cells)) for cells in document.values()):
        document = {name: list(cells.values()) for name, cells in document.items()}
    lists = {name: value for name, value in document.items() if isinstance(value, list) and value}
    if any(is_message(value[0]) for value in lists.values()):
        return None
    if names_known_columns(lists, column) and len({len(value) for value in lists.values()}) == 1:
        return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    if names_known_columns(document, column):
        return None
    if lists.keys() >= {"columns", "data"} and all(isinstance(cells, list) for cells in lists["data"]):
        return [dict(zip(map(str, lists["columns"]), cells, strict=False)) for cells in lists["data"]]
    return next(iter(lists.values())) if len(lists) == 1 else None


class _Reader:
    def __init__(self, text: TextIO) -> None:
        self.line = 1
        self._text = text
        self._buffer = ""
        self._at = 0
        self._decoder = json.JSONDecoder(strict=False, object_pairs_hook=_unique_keys)

    def peek(self) -> str:
        """The first character of what comes next, or nothing at the end."""
        while True:
            end = _skip(self._buffer, self._at)
            if end < len(self._buffer) - 256 or not self._fill_after_gap(end):
                self._move_to(_skip(self._buffer, self._at))
                return self._buffer[self._at : self._at + 1]

    def starts_array_of_rows(self) -> bool:
        """As opposed to an array of turns, which is one row."""
        if _ARRAY_OF_ROWS.match(self._buffer, self._at):
            return True
        if self._buffer[self._at] != "[":
            return False
        try:
            return not is_message(self._decoder.raw_decode(self._buffer, self._buffer.index("{", self._at))[0])
        except (ValueError, RecursionError):
            return True

    def advance(self) -> None:
        self._at += 1

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if cut_short and self._fill():
                    continue
                raise _invalid(self._line_of(error), error.msg.removesuffix(" at").removesuffix(" starting")) from None
            except RecursionError:
                raise _invalid(self.line, "it is nested too deeply") from None
            except ValueError as error:
                raise _invalid(self.line, str(error)) from None
            if end - self._at > MAX_ROW_CHARACTERS:
                raise row_too_large(f"line {self.line:,}")
            self._move_to(end)
            return value

    def _line_of(self, error: json.JSONDecodeError) -> int:
        """A cut row of JSON Lines is noticed on the next line, but the fault is on its own."""
        row = self._buffer[self._at : error.pos + 1]
        first_line, _, rest = row.partition("\n")
        return self.line if len(first_line) > 2 and rest.startswith("{") else self.line + row.rstrip().count("\n")

    def _fill_after_gap(self, end: int) -> bool:
        # Whole lines only: the gap may end inside a comment.
        self._move_to(max(self._at, self._buffer.rfind("\n", self._at, end) + 1))
        return self._fill()

    def _fill(self) -> bool:
        pending = len(self._buffer) - self._at
        if pending > MAX_ROW_CHARACTERS:
            raise row_too_large(f"line {self.line:,}")
        more = self._text.read(max(_CHUNK_CHARACTERS, pending))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position


def _skip(text: str, position: int) -> int:
    gap = _BETWEEN_ROWS.match(text, position)
    return gap.end() if gap else position


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs) and (repeated := [key for key, value in pairs if fields[key] != value]):
        raise ValueError(f"the key {repeated[0]!r:.40} has two values")
    return fields


def _invalid(line: int, reason: str) -> QuantkilnError:
    message = f"Line {line:,} is not valid JSON: {reason[:1].lower()}{reason[1:]}."
    return dataset_error("invalid_json", message, "Correct or remove that line. If it is the last, the file was cut.")
