"""Specs as people write them: JSON or YAML, from any editor."""

import json
import math
import re
from pathlib import Path
from typing import Any

import yaml

from app.core.encoding import FENCE, UndecodableError, detect_encoding
from app.core.errors import InvalidSpecError, Problem
from app.core.spec.job import Spec
from app.core.spec.parsing import parse_spec
from app.core.text import format_bytes

MAX_SPEC_BYTES = 256 * 2**10
MAX_DEPTH = 32
MAX_VALUES = 10_000
"""The most values that a spec may hold once its aliases are expanded."""

_FieldPath = tuple[str, ...]
_TAG = "tag:yaml.org,2002:"
# What is typed here is the value: as numbers, `0.30` and `0123456` would lose their zeros.
_VERBATIM = {
    "model", "revision", "wrapper_from", "serve.vllm_version", "calibration.dataset", "calibration.config",
    "calibration.split", "calibration.column", "modules.ignore", "evaluate.modes.name", "publish.repo",
}  # fmt: skip
# YAML 1.2's scalars, which are also JSON's. In PyYAML's 1.1, `010` is 8, `1:30` is 90 and `1e-3` is a string.
_INTEGER = re.compile(r"[-+]?[0-9]{1,64}")
_FLOAT = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_JSON_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"|\t|(?<!\S)//[^\n]*')
_JSON_START = re.compile(r"(?:\s|//[^\n]*)*+\{")
# pydantic reads a quoted number as a number, except in these fields, which are choices.
_NUMERIC_CHOICES = {"method.bits", "method.group_size"}
_RELATIVE = ("./", "../", "~")


def read_spec_file(path: Path) -> Spec:
    """Paths in it that start with `./`, `../` or `~` are resolved from the file's folder."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_SPEC_BYTES + 1)
    except OSError as error:
        raise _refusal("spec_unreadable", f"{path} cannot be read: {error.strerror}.", "Check the path.") from None
    return _decode(raw, path.absolute().parent)


def decode_spec(raw: bytes) -> Spec:
    return _decode(raw, None)


def decode_fields(raw: bytes) -> Any:
    """A part of a spec, read in the same way but not yet checked."""
    return _Builder().build(_compose(_as_text(raw)), (), 0)


def _decode(raw: bytes, folder: Path | None) -> Spec:
    if len(raw) > MAX_SPEC_BYTES:
        message = f"The spec is larger than {format_bytes(MAX_SPEC_BYTES)}."
        raise _refusal("spec_too_large", message, "Calibration text belongs in a data set, not in the spec.")
    builder = _Builder()
    data = builder.build(_compose(_as_text(raw)), (), 0)
    if folder is not None and isinstance(data, dict):
        for section, key in ((data, "model"), (data, "wrapper_from"), (data.get("calibration"), "dataset")):
            if isinstance(section, dict) and isinstance(section.get(key), str):
                section[key] = _resolve(section[key], folder)
    try:
        return parse_spec(data)
    except InvalidSpecError as error:
        several_lines = b"\n" in raw.strip()
        problems = [builder.with_line(problem) if several_lines else problem for problem in error.problems]
        raise InvalidSpecError(problems) from None


def _resolve(value: str, folder: Path) -> str:
    if not (value.strip() + "/").startswith(_RELATIVE):
        return value
    try:
        return str((folder / Path(value.strip()).expanduser()).resolve())
    except (RuntimeError, ValueError, OSError) as error:
        raise _refusal(
            "invalid_value", f"The path {value!r} cannot be resolved: {error}", "Write it in full."
        ) from None


def _as_text(raw: bytes) -> str:
    try:
        text = raw.decode(detect_encoding([raw]))
    except UndecodableError as error:
        raise _refusal("invalid_encoding", f"The spec's {error}.", "Save it as UTF-8 text.") from None
    text = re.sub(r"\r\n?", "\n", text).lstrip("\ufeff").removesuffix("\x1a")
    text = FENCE.sub("", text)
    if _JSON_START.match(text):
        return _JSON_TOKEN.sub(_json_token_as_yaml, text)
    # Web pages indent with no-break spaces. Tabs can be read as indentation unless spaces are used for it too.
    text = re.sub(r"(?m)^[ \xa0]+|(?<=:)[\t\xa0]+", lambda gap: " " * len(gap[0]), text)
    text = re.sub(r"(?m)(?<![ \t])[ \t]++(?:$|(?=#))", lambda gap: " " * len(gap[0]), text)
    if not re.search(r"(?m)^ +[^\s#]", text):
        text = re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text)
    return text


def _json_token_as_yaml(token: re.Match[str]) -> str:
    """PyYAML reads JSON, with line numbers, but for its tabs and the characters that only YAML needs escaped."""
    if not token[0].startswith('"'):
        return " "
    return re.sub("[\x7f-\x9f\u2028\u2029\ufffe\uffff]", lambda character: json.dumps(character[0])[1:-1], token[0])


def _compose(text: str) -> yaml.Node:
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise _too_complex(event.start_mark.line + 1 if event.start_mark else 1)
        documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.value != ""]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(text, error) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise _refusal("invalid_syntax", f"Line {line} holds a character that is not allowed.", "Remove it.") from None
    if not documents:
        raise _refusal("invalid_spec", "The spec is empty.", "Start with `model: OWNER/NAME`.")
    if len(documents) > 1:
        message = f"A second document starts on line {_line(documents[1])}."
        raise _refusal("invalid_syntax", message, "Keep one spec a file.")
    node: yaml.Node = documents[0]
    return node


def _syntax_error(text: str, error: yaml.MarkedYAMLError) -> InvalidSpecError:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    reason = str(error.problem)
    if error.context and error.context_mark and error.context_mark.line + 1 != line:
        reason += f", {error.context} that starts on line {error.context_mark.line + 1}"
    hint = "Check the indentation, quotes and brackets there. Quote a value that starts with `*` or holds `: `."
    if "'\\t'" in reason:
        reason, hint = "it has a tab where other lines have spaces", "Indent with spaces only."
    elif "escape" in reason:
        hint = "Double each backslash, or in YAML use single quotes."
    language = "JSON" if _JSON_START.match(text) else "YAML"
    return _refusal("invalid_syntax", f"Line {line} is not valid {language}: {reason}.", hint)


class _Builder:
    """Builds plain values from YAML's nodes, counting them, and remembers the line of each field."""

    def __init__(self) -> None:
        self._values = 0
        self._lines: dict[str, int] = {}

    def build(self, node: yaml.Node, path: _FieldPath, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise _too_complex(_line(node))
        if not node.tag.startswith(_TAG) or node.tag.startswith(f"{_TAG}python"):
            message = f"Line {_line(node)} has the tag {node.tag}, and a spec takes no tags."
            raise _refusal("invalid_syntax", message, "Remove it, or quote a value that starts with `!`.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*path, str(index)), depth + 1) for index, item in enumerate(node.value)]
        field = ".".join(part for part in path if not part.isdigit())
        if field in _NUMERIC_CHOICES and _INTEGER.fullmatch(node.value):
            return int(node.value)
        return _scalar(node, field in _VERBATIM)

    def with_line(self, problem: Problem) -> Problem:
        field = problem.field or ""
        while field and field not in self._lines:
            field = field.rpartition(".")[0]
        if not field:
            return problem
        return problem.model_copy(update={"message": f"Line {self._lines[field]}: {problem.message}"})

    def _mapping(self, node: yaml.MappingNode, path: _FieldPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        fields: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            if key_node.tag == f"{_TAG}merge":
                parents = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
                if all(isinstance(parent, yaml.MappingNode) for parent in parents):
                    for parent in parents:
                        merged = self.build(parent, path, depth + 1) | merged
                    continue
            if not isinstance(key_node, yaml.ScalarNode):
                message = f"Line {_line(key_node)} has a list or a mapping where a field's name belongs."
                raise _refusal("invalid_syntax", message, "Fill in any `{{ placeholder }}`, or quote it.")
            key = _scalar(key_node, verbatim=True) or key_node.value
            field = ".".join((*path, key))
            if key in fields:
                message = f"`{field}` is given on line {lines[key]} and again on line {_line(key_node)}."
                raise _refusal("duplicate_field", message, "Keep one of them.", field)
            self._lines[field] = lines[key] = _line(key_node)
            fields[key] = self.build(value_node, (*path, key), depth + 1)
        return merged | fields


def _scalar(node: yaml.Node, verbatim: bool) -> Any:
    # JSON escapes a character beyond the basic plane as two surrogates.
    text: str = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if getattr(node, "style", None):
        return text
    if node.tag == f"{_TAG}null":
        return None
    if verbatim:
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if node.tag == f"{_TAG}bool":
        return text.lower() in ("yes", "on")
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if len(text) <= 64 and _FLOAT.fullmatch(text) and math.isfinite(float(text)) else text


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def _too_complex(line: int) -> InvalidSpecError:
    message = f"At line {line}, the spec nests deeper than {MAX_DEPTH} levels or holds more than {MAX_VALUES:,} values."
    return _refusal("spec_too_complex", message, "Flatten it, and remove aliases that repeat other aliases.")


def _refusal(code: str, message: str, hint: str, field: str | None = None) -> InvalidSpecError:
    return InvalidSpecError([Problem(code=code, message=message, hint=hint, field=field)])
