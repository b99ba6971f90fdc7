"""Which projections a spec quantizes, and which of its rules each falls under."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from app.core.errors import Problem
from app.core.model.anatomy import QUANTIZABLE_ROLES, Anatomy, Linear, Role
from app.core.model.patterns import Matches, match_patterns
from app.core.spec.recipe import Modules, Rule

PATTERN_SECONDS = 1
_PRESET_ROLES = {"all_linear": QUANTIZABLE_ROLES, "mlp_only": (Role.MLP, Role.EXPERTS)}


@dataclass(frozen=True)
class Selection:
    quantized: list[Linear]
    ignored: list[Linear]  # The preset or a rule has these, but `modules.ignore` takes them out.
    rule_of: dict[str, int]  # This gives the index of the first rule that matches a module, if one does.
    problems: list[Problem]


def select_modules(
    source: Anatomy, modules: Modules, seconds: float = math.inf, rules: Sequence[Rule] = ()
) -> Selection:
    """`seconds` limits the processor time of the patterns. Only the plan sets it: a worker must match them all."""
    deadline = time.thread_time() + seconds
    ignore = match_patterns(source, modules.ignore, "modules.ignore", deadline)
    example = next((item.name for item in reversed(source.candidates) if item.layer is not None), "lm_head")
    hint = f"Remove it or mend it: names look like `{example}`, and a regular expression starts with `re:`."
    problems = [*ignore.problems, *_unmatched(ignore, "ignore_matches_nothing", "modules.ignore", hint)]

    rule_of: dict[str, int] = {}
    for index, rule in enumerate(rules):
        at = f"rules.{index}.match"
        matches = match_patterns(source, rule.match, at, deadline)
        found = [item.name for item in source.candidates if item.name in matches.by_module]
        taken = [name for name in found if name not in rule_of and name not in ignore.by_module]
        problems += [*matches.problems, *_unmatched(matches, "rule_matches_nothing", at, hint)]
        problems += _without_effect(matches, found, taken, at)
        rule_of = dict.fromkeys(found, index) | rule_of

    chosen = [item for item in source.candidates if item.role in _PRESET_ROLES[modules.preset] or item.name in rule_of]
    return Selection(
        [linear for linear in chosen if linear.name not in ignore.by_module],
        [linear for linear in chosen if linear.name in ignore.by_module],
        rule_of,
        problems,
    )


def fused_layers(linears: Iterable[Linear]) -> list[str]:
    return list(dict.fromkeys(linear.fused_name for linear in linears))


def _unmatched(matches: Matches, code: str, at: str, hint: str) -> Iterator[Problem]:
    used = set().union(*matches.by_module.values())
    for pattern in (pattern for pattern in matches.tried if pattern not in used):
        yield Problem(code=code, message=f"`{pattern}` matches no module of this model.", hint=hint, field=at)


def _without_effect(matches: Matches, found: list[str], taken: list[str], at: str) -> Iterator[Problem]:
    """The patterns of a rule that match something, but nothing that the rule could then quantize."""
    anything, quantizable, effective = (
        set().union(*(matches.by_module[name] for name in names)) for names in (matches.by_module, found, taken)
    )
    for pattern in sorted(anything - effective):
        if pattern in quantizable:
            message = f"All that `{pattern}` matches is taken by an earlier rule, or by modules.ignore."
            hint = "Remove the pattern, or put its rule first."
        else:
            message = f"`{pattern}` matches only what is never quantized, such as norms, routers and embeddings."
            hint = "Match projections of attention, MLPs or experts, or `lm_head`."
        yield Problem(code="rule_matches_nothing", message=message, hint=hint, field=at)
