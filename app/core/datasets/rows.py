"""Find the sample in a row, whichever file format or Hub data set the row came from."""

import ast
import functools
import itertools
import json
import re
import statistics
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from app.core.datasets.limits import dataset_error
from app.core.datasets.samples import BadSampleError, Chat, Sample, clean_text, is_message, plain_name, read_messages
from app.core.errors import QuantkilnError
from app.core.text import some_of

Row = tuple[str, Any]
"""Where a row stands, such as `line 3`, and its value."""

_CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns")
_PROMPT_COLUMNS = ("instruction", "prompt", "question", "problem", "query", "user", "human", "input", "inputs")
_CONTEXT_COLUMNS = ("input", "context")
_RESPONSE_COLUMNS = (
    "response",
    "completion",
    "output",
    "answer",
    "solution",
    "assistant",
    "reply",
    "chosen",
    "targets",
)
_SYSTEM_COLUMNS = ("system", "system_prompt")
_TEXT_COLUMNS = ("text", "content", "document", "article", "body", "sentence")
_LABEL_COLUMN = re.compile(r"(.*_)?(id|uuid|url|label|source|category|lang|language|date|timestamp|split)|unnamed.*|")
_NUMBER = re.compile(r"[\d\s.,:/+-]*")
_STORED_TURNS = re.compile(r"""\s*\[\s*\{\s*["']""")
_MAX_LITERAL_CHARACTERS = 2**20
_SHORTEST_PROSE = 24  # Characters. Beside longer cells, a column of shorter ones holds labels.
_ROWS_JUDGED = 16

_column_name = functools.lru_cache(maxsize=1024)(plain_name)


@dataclass(frozen=True)
class _Layout:
    kind: Literal["chat", "pair", "text"]
    columns: tuple[str, ...]


def names_known_columns(names: Iterable[str], column: str | None) -> bool:
    plain = {plain_name(name) for name in names}
    return _known_layout(plain) is not None or (column is not None and plain_name(column) in plain)


def names_a_sample(name: str) -> bool:
    """Whether such a column holds a sample, or part of one. Without an answer, `user` is only who wrote it."""
    return plain_name(name) in {*_CHAT_COLUMNS, *_PROMPT_COLUMNS, *_RESPONSE_COLUMNS, *_TEXT_COLUMNS} - {"user"}


def samples_in(rows: Iterable[Row], column: str | None = None) -> Iterator[Sample]:
    """Blank rows yield nothing. A row that cannot be read is an error, never skipped."""
    layout = None
    rest = iter(rows)
    first_rows = list(itertools.islice(rest, _ROWS_JUDGED))
    for place, row in itertools.chain(first_rows, rest):
        try:
            if isinstance(row, dict):
                fields = _by_plain_name(row)
                if all(_is_blank(value) for value in fields.values()):
                    continue
                if column:
                    layout = _chosen_layout(fields, column, place)
                else:
                    layout = _found_layout(fields, layout) or _guessed_layout(fields, first_rows, place)
                sample = _read_fields(fields, layout)
            elif column and not _is_blank(row):
                message = f"`calibration.column` is {column!r}, but {place} has no columns."
                raise QuantkilnError("unknown_column", message, "Remove the field.", "calibration.column")
            else:
                sample = _read_value(row)
        except BadSampleError as error:
            hint = "Correct or remove that row, or name another column in `calibration.column`."
            raise dataset_error("invalid_row", f"{place.capitalize()} {error}.", hint) from None
        if sample:
            yield sample


def _by_plain_name(row: dict[Any, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in row.items():
        name = _column_name(key)
        if _is_blank(fields.get(name)):
            fields[name] = value
        elif not _is_blank(value) and value != fields[name]:
            raise BadSampleError(f"has two columns named `{name}`")
    return fields


def _is_blank(value: object) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _known_layout(names: Collection[str]) -> _Layout | None:
    def first(candidates: tuple[str, ...]) -> str | None:
        return next((name for name in candidates if name in names), None)

    if chat := first(_CHAT_COLUMNS):
        return _Layout("chat", (chat,))
    if (prompt := first(_PROMPT_COLUMNS)) and (response := first(_RESPONSE_COLUMNS)):
        return _Layout("pair", (prompt, response))
    if text := first(_TEXT_COLUMNS):
        return _Layout("text", (text,))
    return None


def _chosen_layout(fields: dict[str, Any], column: str, place: str) -> _Layout:
    if _column_name(column) not in fields:
        message = f"{place.capitalize()} has no column {column!r}."
        raise QuantkilnError("unknown_column", message, f"Its columns are {some_of(fields, 12)}.", "calibration.column")
    return _Layout("text", (_column_name(column),))


def _found_layout(fields: dict[str, Any], previous: _Layout | None) -> _Layout | None:
    filled = {name: value for name, value in fields.items() if not _is_blank(value)}
    if previous and all(name in filled for name in previous.columns):
        return previous
    if known := _known_layout(filled) or _known_layout(fields):
        return known
    if previous and all(name in fields for name in previous.columns):
        return previous
    if previous:
        raise BadSampleError(
            f"has {some_of(fields, 6)}, but the rows before it have `{'` and `'.join(previous.columns)}`"
        )
    return None


def _guessed_layout(fields: dict[str, Any], first_rows: list[Row], place: str) -> _Layout:
    """The one column that holds prose, judged by several rows: any one of them may be untypical."""
    lengths: defaultdict[str, list[int]] = defaultdict(list)
    for row in (fields, *(row for _, row in first_rows if isinstance(row, dict))):
        for key, value in row.items():
            if (name := _column_name(key)) in fields and not _is_blank(value) and _may_be_sample(name, value):
                lengths[name].append(len(str(value)))
    candidates = list(lengths)
    prose = [name for name in candidates if names_a_sample(name) or statistics.mean(lengths[name]) >= _SHORTEST_PROSE]
    if len(prose or candidates) == 1:
        return _Layout("text", tuple(prose or candidates))
    message = f"It is not clear which column of {place} holds the text: {some_of(candidates or fields, 12)}."
    hint = "Name one in `calibration.column`, or rename it to `text` or `messages`."
    raise QuantkilnError("ambiguous_column", message, hint, "calibration.column")


def _may_be_sample(name: str, value: object) -> bool:
    if isinstance(value, list):
        return is_message(value[0])
    return isinstance(value, str) and not _NUMBER.fullmatch(value) and not _LABEL_COLUMN.fullmatch(name)


def _read_fields(fields: dict[str, Any], layout: _Layout) -> Sample | None:
    if layout.kind == "pair":
        sample: Sample | None = _read_pair(fields, *layout.columns)
    else:
        sample = _read_value(fields[layout.columns[0]], must_parse=layout.kind == "chat")
    if not isinstance(sample, Chat):
        return sample
    messages = sample.messages
    system = next((fields[name] for name in _SYSTEM_COLUMNS if isinstance(fields.get(name), str)), "")
    if clean_text(system) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": clean_text(system)}, *messages]
    tools = _decode_cell(fields.get("tools"))
    return Chat(messages, tools if isinstance(tools, list) and tools else None)


def _read_pair(fields: dict[str, Any], prompt_column: str, response_column: str) -> Chat | None:
    prompt, response = _read_value(fields[prompt_column]), _read_value(fields[response_column])
    if isinstance(response, Chat) and response.messages[0]["role"] != "assistant":
        return response  # Preference sets repeat the prompt inside `chosen`.
    if not isinstance(prompt, Chat):
        contexts = (fields.get(name) for name in _CONTEXT_COLUMNS if name != prompt_column)
        prompt = "\n\n".join(filter(None, [prompt, *(clean_text(text) for text in contexts if isinstance(text, str))]))
    messages: list[dict[str, Any]] = []
    for role, part in (("user", prompt), ("assistant", response)):
        if part:
            messages += part.messages if isinstance(part, Chat) else [{"role": role, "content": part}]
    return Chat(messages) if messages else None


def _read_value(value: object, must_parse: bool = False) -> Sample | None:
    decoded = _decode_cell(value)
    if isinstance(decoded, str) and must_parse and _STORED_TURNS.match(decoded):
        raise BadSampleError("has a list of turns that is not valid JSON")
    if isinstance(value, list) or (isinstance(decoded, list) and (must_parse or is_message(decoded[0]))):
        if all(isinstance(turn, str) for turn in decoded) and must_parse:
            decoded = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(decoded)]
        messages = read_messages(decoded)
        return Chat(messages) if messages else None
    return clean_text(value)


def _decode_cell(value: Any) -> Any:
    """A table holds a list of turns as JSON or, when pandas wrote it, as a Python literal."""
    if not isinstance(value, str) or not _STORED_TURNS.match(value):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            literal = ast.literal_eval(value.strip()) if len(value) <= _MAX_LITERAL_CHARACTERS else value
        return json.loads(json.dumps(literal))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
