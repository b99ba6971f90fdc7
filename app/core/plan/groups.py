"""The plan's account of every module: quantized, or left alone and why."""

from collections import defaultdict

from app.core.model.anatomy import Role
from app.core.plan.draft import Draft
from app.core.plan.types import ModuleGroup, ModulePlan

_IGNORED = "ignored"
_REASONS: dict[str, str] = {
    _IGNORED: "Matched by modules.ignore.",
    Role.ATTENTION: "The mlp_only preset leaves attention alone.",
    Role.LM_HEAD: "Its errors go straight into the logits. A rule can quantize it.",
    Role.EMBEDDINGS: "A look-up table, not a matrix product.",
    Role.NORMS: "Tiny, and they scale everything after them.",
    Role.ROUTERS: "A small error sends a token to another expert.",
    Role.SHARED_EXPERT_GATES: "A single output: too small for the kernels.",
    Role.DELTANET_GATES: "Narrower than Marlin's tile once split across GPUs.",
    Role.VISION: "Calibration is text, so it never reaches the vision tower.",
    Role.MTP: "Multi-token prediction does not run during calibration.",
    Role.SMALL: "Biases, convolutions and other small tensors.",
    Role.UNRECOGNISED: "Not recognised as an attention, MLP or expert projection.",
}
_DROPPED = "Left out of the checkpoint by modules.text_only."


def plan_modules(draft: Draft) -> ModulePlan:
    source, selection = draft.source, draft.selection
    members: defaultdict[tuple[bool, str], list[tuple[str, int]]] = defaultdict(list)
    for linear in selection.quantized:
        members[True, linear.role].append((linear.name, linear.elements))
    for linear in selection.ignored:
        members[False, _IGNORED].append((linear.name, linear.elements))
    selected = {linear.tensor for linear in (*selection.quantized, *selection.ignored)} - {source.embeddings}
    for name, role in source.roles.items():
        if name not in selected:
            members[False, role].append((name.removesuffix(".weight"), source.files.tensors[name].elements))

    groups = [
        ModuleGroup(
            name=str(group),
            quantized=quantized,
            modules=len({name.removesuffix(".bias") for name, _ in items}),
            parameters=sum(elements for _, elements in items),
            reason=None if quantized else _reason(draft, group),
            example=items[0][0],
        )
        for (quantized, group), items in members.items()
    ]
    groups.sort(key=lambda group: (not group.quantized, -group.parameters))
    covered = sum(linear.elements for linear in selection.quantized)
    saved = covered + sum(item.tensor.elements for item in draft.contents.carried.values())
    saved += sum(source.files.tensors[name].elements for name in draft.contents.rewritten)
    return ModulePlan(
        quantized=len(selection.quantized), parameter_share=round(covered / max(saved, 1), 4), groups=groups
    )


def _reason(draft: Draft, group: str) -> str:
    return _REASONS[group] if group == _IGNORED or draft.contents.naming.keeps(Role(group)) else _DROPPED
