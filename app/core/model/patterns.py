"""Match the patterns of `modules.ignore` and of `rules` against a model's names."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import re2

from app.core.errors import Problem
from app.core.model.anatomy import Anatomy, Role
from app.core.model.naming import Namespace, Naming

_PATTERN_BYTES = 64 * 2**10


@dataclass(frozen=True)
class Matches:
    by_module: dict[str, set[str]] = field(default_factory=dict)  # Only modules that some pattern matches are here.
    problems: list[Problem] = field(default_factory=list)
    tried: list[str] = field(default_factory=list)  # These patterns were valid, and were held against every name.


def match_patterns(source: Anatomy, patterns: Sequence[str], at: str, deadline: float) -> Matches:
    """`at` is the spec's field. `deadline` is in this thread's processor time."""
    if not patterns:
        return Matches()
    # RE2 runs in linear time, but 64 patterns that defeat its cache still take ten seconds on 18,000 names.
    options = re2.Options()
    options.log_errors = False
    matcher = re2.Set.SearchSet(options)
    options.max_mem = _PATTERN_BYTES  # This now limits each pattern alone, as the set has taken its own copy.
    valid: list[str] = []
    problems: list[Problem] = []
    for pattern in patterns:
        try:
            re2.compile(_as_regex(pattern), options)
        except re2.error:
            hint = "Write it in RE2's syntax: no look-around, no back-references and no huge repeat counts."
            problems.append(_invalid(at, f"`{pattern}` is not a valid regular expression.", hint))
        else:
            matcher.Add(_as_regex(pattern))
            valid.append(pattern)
    too_complex = _invalid(at, "The patterns are too complex together.", "Use fewer, with smaller repeat counts.")
    try:
        matcher.Compile()
    except re2.error:
        return Matches(problems=[*problems, too_complex])

    # People copy names from the source or from the text-only model, so both spellings count.
    text_names = Naming(source, Namespace.TEXT)
    roles = {name.removesuffix(".weight"): role for name, role in source.roles.items()}
    roles |= {linear.name: linear.role for linear in source.linears} | {"lm_head": Role.LM_HEAD}
    by_module: dict[str, set[str]] = {}
    for name, role in roles.items():
        spellings = {name, "lm_head" if role is Role.LM_HEAD else text_names.rename(name, role)}
        if hits := {valid[index] for spelling in spellings for index in matcher.Match(spelling) or ()}:
            by_module[name] = hits
        if time.thread_time() > deadline:
            return Matches(problems=[*problems, too_complex])
    return Matches(by_module, problems, valid)


def _as_regex(pattern: str) -> str:
    if pattern.startswith("re:"):
        return f"^(?:{pattern.removeprefix('re:')})"
    glob = "".join({"*": ".*", "?": "."}.get(character) or re2.escape(character) for character in pattern)
    return rf"(?:^|\.){glob}(?:\.|$)"


def _invalid(at: str, message: str, hint: str) -> Problem:
    return Problem(code="invalid_pattern", message=message, hint=hint, field=at)
