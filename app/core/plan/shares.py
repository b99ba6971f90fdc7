"""Each of a spec's methods, with the modules that fall to it."""

from dataclasses import dataclass, replace

from app.core.model.anatomy import Linear, Role
from app.core.model.selection import Selection
from app.core.schemes import Method, Situation
from app.core.spec import Spec


@dataclass(frozen=True)
class Share:
    field: str  # The spec names the method here, as in `rules.0.method`.
    asked: Method
    situation: Situation
    method: Method  # This is `asked` with its defaults resolved.
    modules: list[Linear]


def shares_of(spec: Spec, selection: Selection, situation: Situation) -> list[Share]:
    """Rules that come to the same method have one share, and so one config group."""
    methods = list(spec.methods.values())
    owners = [methods.index(method) for method in methods]
    shares: list[Share] = []
    for index, (field, asked) in enumerate(spec.methods.items()):
        if owners[index] != index:
            continue
        # The spec's own method comes before the first rule's.
        modules = [item for item in selection.quantized if owners[selection.rule_of.get(item.name, -1) + 1] == index]
        widths, has_experts = {item.columns for item in modules}, any(item.role is Role.EXPERTS for item in modules)
        own = replace(situation, input_widths=frozenset(widths), has_experts=has_experts)
        share = Share(field, asked, own, asked.resolve(own), modules)
        if twin := next((earlier for earlier in shares if earlier.method == share.method), None):
            twin.modules.extend(modules)
        else:
            shares.append(share)
    return shares
