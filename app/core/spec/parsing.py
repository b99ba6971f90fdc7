"""Turn decoded JSON or YAML into a spec, or into every problem with it."""

import difflib
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from app.core.errors import InvalidSpecError, Problem
from app.core.remedies import remedy_for
from app.core.schemes import METHODS
from app.core.spec.job import Spec

_NOT_OFFERED = {
    "desc_act": "vLLM does not load grouped desc_act, so it is not offered. Remove the field.",
    "sym": "The field is called `symmetric`.",
}


def parse_spec(data: object) -> Spec:
    if not isinstance(data, dict):
        message = f"A spec is a mapping of fields, not {type(data).__name__}."
        raise InvalidSpecError([Problem(code="invalid_spec", message=message, hint="Start with `model: OWNER/NAME`.")])
    try:
        return Spec.model_validate(data)
    except ValidationError as error:
        raise InvalidSpecError(spec_problems(error.errors())) from None


def spec_problems(errors: Sequence[ErrorDetails]) -> list[Problem]:
    """One problem a field, from pydantic's errors with locations relative to the spec."""
    problems: dict[str | None, Problem] = {}
    for error in errors:
        problem = _describe(error)
        problems.setdefault(problem.field, problem)
    return list(problems.values())


def _describe(error: ErrorDetails) -> Problem:
    path = _field_path(error["loc"])
    field = ".".join(path)
    if error["type"] == "extra_forbidden":
        return Problem(code="unknown_field", message=f"Unknown field `{field}`.", hint=_suggest(path), field=field)
    if error["type"] == "missing":
        return Problem(code="missing_field", message=f"`{field}` is required.", hint=f"Add `{field}`.", field=field)
    if error["type"] == "union_tag_invalid":
        asked = str(error.get("ctx", {}).get("tag"))[:80]
        nearest = difflib.get_close_matches(asked, METHODS, n=1)
        hint = f"Did you mean `{nearest[0]}`? " if nearest else ""
        hint += f"The methods are: {', '.join(METHODS)}."
        return Problem(code="invalid_value", message=f"There is no method `{asked}`.", hint=hint, field=field)
    message = f"`{field or 'spec'}` cannot be {error['input']!r:.80}."
    return Problem(code="invalid_value", message=message, hint=remedy_for(error), field=field or None)


def _field_path(location: Sequence[int | str]) -> list[str]:
    """Drop the method's type, which pydantic puts into a location after `method`."""
    path = [str(part) for part in location]
    tags = {index for index in range(1, len(path) - 1) if path[index - 1] == "method" and path[index] in METHODS}
    return [part for index, part in enumerate(path) if index not in tags]


def _suggest(path: list[str]) -> str:
    *parent, name = [part for part in path[:-1] if not part.isdigit()] + path[-1:]
    if name in _NOT_OFFERED:
        return _NOT_OFFERED[name]
    known = set(_field_paths(Spec))
    if (*parent, name) in known:
        return f"`{name}` belongs to another `method.type`. Remove it, or change the type."
    siblings = sorted(other[-1] for other in known if list(other[:-1]) == parent)
    if elsewhere := sorted((".".join(other) for other in known if other[-1] == name), key=len):
        return f"Did you mean `{elsewhere[0]}`?"
    if nearest := difflib.get_close_matches(name[:64].lower(), siblings, n=1, cutoff=0.55):
        return f"Did you mean `{'.'.join([*parent, nearest[0]])}`?"
    return f"The fields here are: {', '.join(siblings)}."


def _field_paths(annotation: Any, prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield (*prefix, name)
            yield from _field_paths(field.annotation, (*prefix, name))
    else:
        for argument in get_args(annotation):
            yield from _field_paths(argument, prefix)
