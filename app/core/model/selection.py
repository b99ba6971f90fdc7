"""Which projections a spec quantizes."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass

import re2

from app.core.errors import Problem
from app.core.model.anatomy import QUANTIZABLE_ROLES, Anatomy, Linear, Role
from app.core.model.naming import Namespace, Naming
from app.core.spec.recipe import Modules

PATTERN_SECONDS = 1
_PATTERN_BYTES = 64 * 2**10
_PRESET_ROLES = {"all_linear": QUANTIZABLE_ROLES, "mlp_only": (Role.MLP, Role.EXPERTS)}


@dataclass(frozen=True)
class Selection:
    quantized: list[Linear]
    ignored: list[Linear]  # The preset has these, but `modules.ignore` takes them out.
    problems: list[Problem]


def select_modules(source: Anatomy, modules: Modules, seconds: float = math.inf) -> Selection:
    """`seconds` limits the processor time of the patterns. Only the plan sets it: a worker must match them all."""
    candidates = [linear for linear in source.linears if linear.role in _PRESET_ROLES[modules.preset]]
    if not modules.ignore:
        return Selection(candidates, [], [])

    # RE2 runs in linear time, but 64 patterns that defeat its cache still take ten seconds on 18,000 names.
    deadline = time.thread_time() + seconds
    options = re2.Options()
    options.log_errors = False
    matcher = re2.Set.SearchSet(options)
    options.max_mem = _PATTERN_BYTES  # Of each pattern alone: the set has taken its copy.
    patterns: list[str] = []
    problems: list[Problem] = []
    for pattern in modules.ignore:
        try:
            re2.compile(_as_regex(pattern), options)
        except re2.error:
            hint = "Write it in RE2's syntax: no look-around, no back-references and no huge repeat counts."
            problems.append(_problem("invalid_pattern", f"`{pattern}` is not a valid regular expression.", hint))
        else:
            matcher.Add(_as_regex(pattern))
            patterns.append(pattern)
    try:
        matcher.Compile()
    except re2.error:
        return Selection(candidates, [], [*problems, _too_complex()])

    # People copy names from the source or from the text-only model, so both spellings count.
    text_names = Naming(source, Namespace.TEXT)
    roles = {name.removesuffix(".weight"): role for name, role in source.roles.items()}
    roles |= {linear.name: linear.role for linear in source.linears} | {"lm_head": Role.LM_HEAD}
    hits: dict[str, list[int]] = {}
    for name, role in roles.items():
        hits[name] = [i for spelling in {name, text_names.rename(name, role)} for i in matcher.Match(spelling) or ()]
        if time.thread_time() > deadline:
            return Selection(candidates, [], [*problems, _too_complex()])
    used = {index for indexes in hits.values() for index in indexes}
    example = candidates[-1].name if candidates else "lm_head"
    for index, pattern in enumerate(patterns):
        if index not in used:
            hint = f"Remove it or mend it: names look like `{example}`, and a regular expression starts with `re:`."
            problems.append(_problem("ignore_matches_nothing", f"`{pattern}` matches no module of this model.", hint))
    return Selection(
        [linear for linear in candidates if not hits[linear.name]],
        [linear for linear in candidates if hits[linear.name]],
        problems,
    )


def fused_layers(linears: Iterable[Linear]) -> list[str]:
    return list(dict.fromkeys(linear.fused_name for linear in linears))


def _as_regex(pattern: str) -> str:
    if pattern.startswith("re:"):
        return f"^(?:{pattern.removeprefix('re:')})"
    glob = "".join({"*": ".*", "?": "."}.get(character) or re2.escape(character) for character in pattern)
    return rf"(?:^|\.){glob}(?:\.|$)"


def _too_complex() -> Problem:
    return _problem(
        "invalid_pattern", "The patterns are too complex together.", "Use fewer, with smaller repeat counts."
    )


def _problem(code: str, message: str, hint: str) -> Problem:
    return Problem(code=code, message=message, hint=hint, field="modules.ignore")
