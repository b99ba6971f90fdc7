"""Between a spec and the form's controls, in both directions and with nothing lost."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from app.core.errors import InvalidSpecError, Problem
from app.core.schemes import METHODS
from app.core.spec import Spec, parse_spec
from app.core.spec.evaluate import Evaluate
from app.core.spec.files import decode_fields
from app.dashboard.access import Fields
from app.dashboard.form_fields import FIELDS, SWITCHES, Field
from app.dashboard.formats import as_yaml, spec_fields

MORE = "more"
"""The control that takes, as YAML, whatever has no control of its own."""

_DEFAULTS: dict[str, Any] = Spec(model="-", evaluate=Evaluate()).model_dump(mode="json") | {"model": None}
for _kind, _method in METHODS.items():
    _DEFAULTS["method"] = _method(type=_kind).model_dump() | _DEFAULTS["method"]
_RULE_ARROW = "->"


def default_of(field: Field) -> Any:
    section, _, name = field.path.rpartition(".")
    return (_DEFAULTS[section] if section else _DEFAULTS)[name]


def placeholder_of(field: Field) -> str:
    return field.unset or "".join(_texts(field, default_of(field)))


def form_of(spec: Spec | None) -> Fields:
    """`None` gives the empty form."""
    rest = spec_fields(spec) if spec else {}
    pairs = [(name, "on") for name in SWITCHES if (getattr(spec, name) if spec else Spec.model_fields[name].default)]
    for field in FIELDS.values():
        section, _, name = field.path.rpartition(".")
        holder = (rest.get(section) or {}) if section else rest
        if field.kind == "rules" and not all(map(_fits_a_line, holder.get(name, ()))):
            continue  # They go under More settings.
        if name in holder or field.kind in ("choice", "choices", "flag"):
            pairs += [(field.path, text) for text in _texts(field, holder.pop(name, default_of(field)))]
    return Fields([*pairs, (MORE, as_yaml({name: value for name, value in rest.items() if value not in ({}, None)}))])


def spec_of(form: Fields) -> Spec:
    """Raises `InvalidSpecError`. A control left at its default says nothing, so a whole spec can be pasted as YAML."""
    fields = _more_fields(form.get(MORE, ""))
    problems = []
    for name in SWITCHES:
        if name not in form and fields.get(name) is not None:
            problems.append(_conflict(f"`{name}` is switched off, but More settings has it.", name))
        fields.setdefault(name, {} if name in form else None)
    for field in FIELDS.values():
        section, _, name = field.path.rpartition(".")
        hidden = (section in SWITCHES and section not in form) or _is_for_another_method(field, form)
        if hidden or (value := _value(field, form)) == default_of(field):
            continue
        holder = fields.setdefault(section, {}) if section else fields
        if not isinstance(holder, dict) or holder.setdefault(name, value) != value:
            problems.append(_conflict(f"More settings gives `{field.path}` another value.", field.path))
    try:
        spec = parse_spec(fields)
    except InvalidSpecError as error:
        problems += error.problems
    if problems:
        raise InvalidSpecError(problems)
    return spec


def problems_by_control(problems: Iterable[Problem]) -> dict[str, list[Problem]]:
    placed = defaultdict(list)
    for problem in problems:
        if control := control_of(problem):
            placed[control].append(problem)
    return placed


def control_of(problem: Problem) -> str | None:
    if problem.field is None:
        return None
    path = re.sub(r"\.\d+(\..*)?$", "", problem.field)  # An item of a list belongs to the list's control.
    within = (name for name in FIELDS if name.startswith(f"{path}."))
    return path if path in FIELDS or path in SWITCHES else next(within, MORE)


def curl_command(spec: Spec, origin: str) -> str:
    lines = [
        f"curl {shlex.quote(f'{origin}/v1/jobs')}",
        '-H "Authorization: Bearer $QUANTKILN_API_KEY"',
        "-H 'Content-Type: application/json'",
        f"-d {shlex.quote(json.dumps(spec_fields(spec), indent=2))}",
    ]
    return " \\\n  ".join(lines)


def _is_for_another_method(field: Field, form: Fields) -> bool:
    return bool(field.methods) and form.get("method.type") not in field.methods


def _fits_a_line(rule: dict[str, Any]) -> bool:
    return all(pattern.split() == [pattern] and _RULE_ARROW not in pattern for pattern in rule["match"])


def _rule_line(rule: dict[str, Any]) -> str:
    method = rule["method"]
    return " ".join([*rule["match"], _RULE_ARROW, method["type"] if len(method) == 1 else json.dumps(method)])


def _rule_of(line: str) -> dict[str, Any]:
    """A method with options is written as a mapping. A line without a method is left for the spec to refuse."""
    patterns, arrow, method = line.partition(_RULE_ARROW)
    if method.strip().startswith("{"):
        with suppress(InvalidSpecError):
            return {"match": patterns.split(), "method": decode_fields(method.strip().encode())}
    return {"match": patterns.split(), **({"method": method.strip()} if arrow else {})}


def _more_fields(text: str) -> dict[str, Any]:
    if all(line.lstrip().startswith("#") for line in text.splitlines() if line.strip()):
        return {}
    try:
        fields = decode_fields(text.encode())
    except InvalidSpecError as error:
        raise InvalidSpecError([problem.model_copy(update={"field": MORE}) for problem in error.problems]) from None
    if not isinstance(fields, dict):
        message, hint = "More settings is not a mapping of fields.", "Write lines such as `priority: 10`."
        raise InvalidSpecError([Problem(code="invalid_spec", message=message, hint=hint, field=MORE)])
    return fields


def _conflict(message: str, path: str) -> Problem:
    return Problem(code="conflicting_settings", message=message, hint="Keep one of the two.", field=path)


def _texts(field: Field, value: Any) -> list[str]:
    """What a browser would send for this value."""
    if field.kind == "flag":
        return ["on"] * value
    if field.kind == "choices":
        return list(value)
    if field.kind == "rules":
        return ["\n".join(map(_rule_line, value))]
    if isinstance(value, list):
        return [("\n" if field.kind == "lines" else ", ").join(map(str, value))]
    return ["" if value is None else str(value).removesuffix(".0" * isinstance(value, float))]


def _value(field: Field, form: Fields) -> Any:
    """What cannot be read as the field's type stays text, for the spec to refuse in its own words."""
    if field.kind == "flag":
        return field.path in form
    if field.kind == "choices":
        return form.getlist(field.path)
    text = form.get(field.path, "").strip()
    if not text:
        return default_of(field)
    if field.kind == "choice":
        return next((option for option in field.options if str(option) == text), text)
    if field.kind == "lines":
        return [line.strip() for line in text.splitlines() if line.strip()]
    if field.kind == "rules":
        return [_rule_of(line) for line in text.splitlines() if line.strip()]
    if field.kind == "numbers":
        return [_number(part) for part in text.replace(",", " ").split()]
    return text if field.kind == "text" else _number(text)


def _number(text: str) -> int | float | str:
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?[0-9]{0,18}\.[0-9]+", text) else text
