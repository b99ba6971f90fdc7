"""Can the recipe be carried out, and will vLLM load what it makes?"""

import re
from collections import defaultdict

from app.core.datasets.options import least_dataset_tokens, no_chat_template
from app.core.model.anatomy import Linear, Role
from app.core.plan.backends import backend_obstacles
from app.core.plan.draft import Draft
from app.core.plan.findings import Findings, within
from app.core.plan.shares import Share
from app.core.schemes import Method
from app.core.schemes.scheme import ceil_div
from app.core.spec import Spec
from app.core.spec.recipe import SAMPLING_FIELDS
from app.core.text import some_of


def check_recipe(draft: Draft, calibration_tokens: int | None, findings: Findings) -> None:
    findings.problems += draft.selection.problems
    findings.problems += backend_obstacles(draft.spec, draft.source.family, draft.backend)
    _check_coverage(draft, findings)
    _check_fused_layers(draft, findings)
    for share in draft.shares:
        findings.warnings += [within(share.field, caution) for caution in share.asked.cautions(share.situation)]
        _check_widths(share, findings)
    _check_calibration(draft, calibration_tokens, findings)


def _check_coverage(draft: Draft, findings: Findings) -> None:
    if not draft.quantized:
        ignored = draft.selection.ignored
        hint = "Loosen modules.ignore." if ignored else "Choose a model with attention and MLP projections."
        findings.refuse("nothing_to_quantize", "modules", "No module would be quantized.", hint)
    elif not draft.shares[0].modules:
        message = f"The rules take every module, so none is left for {draft.shares[0].method.title}."
        findings.warn("method_unused", "method", message, "Move one rule's method into `method`.")
    if skipped := len(draft.contents.wanted_sites) - len(draft.contents.sites):
        message = f"{skipped} norms also feed experts that stay unquantized, so their outputs are not smoothed."
        findings.warn("smoothing_skipped", "modules.ignore", message, "Quantize those experts too.")


def _check_fused_layers(draft: Draft, findings: Findings) -> None:
    """vLLM gives all members of a fused layer the scheme of the first, and says nothing."""
    selection = draft.selection
    share_of = {linear.name: share for share in draft.shares for linear in share.modules}
    layers: defaultdict[str, dict[str | None, Linear]] = defaultdict(dict)
    for linear in draft.source.candidates:
        share = share_of.get(linear.name)
        layers[linear.fused_name].setdefault(share.field if share else None, linear)
    ignored = {linear.name for linear in selection.ignored}
    split = {name: members for name, members in layers.items() if len(members) > 1}
    by_ignore = {name: members for name, members in split.items() if None in members and members[None].name in ignored}
    groups = "q/k/v, gate/up, qkv/z, or all the experts of a layer"
    if by_ignore:
        members = next(iter(by_ignore.values()))
        kept = next(linear for field, linear in members.items() if field)
        findings.refuse(
            "partly_quantized_fused_layer",
            "modules.ignore",
            f"vLLM loads {some_of(by_ignore, 2)} as one layer each, in one precision, but {members[None].name} is "
            f"ignored and {kept.name} is not.",
            f"Ignore all of the group or none: {groups}.",
        )
    if by_rule := {name: members for name, members in split.items() if name not in by_ignore}:
        first, second, *_ = next(iter(by_rule.values())).values()
        rule = max(selection.rule_of.get(linear.name, 0) for linear in (first, second))
        gets = [share_of[item.name].method.label if item.name in share_of else "no method" for item in (first, second)]
        findings.refuse(
            "rule_splits_fused_layer",
            f"rules.{rule}.match",
            f"vLLM loads {some_of(by_rule, 2)} as one layer each, in one scheme, but {first.name} gets {gets[0]} and "
            f"{second.name} gets {gets[1]}.",
            f"Match all of the group or none: {groups}.",
        )


def _check_widths(share: Share, findings: Findings) -> None:
    variants = {change: share.method.model_copy(update=dict([change])) for change in share.method.finer_variants()}
    for code, side, word in (("group_size_mismatch", "columns", "input"), ("output_width_mismatch", "rows", "output")):
        if not (uneven := _uneven(share.method, share.modules, side)):
            continue
        modules = [linear for linear, _ in uneven]
        fix = next((change for change, variant in variants.items() if not _uneven(variant, share.modules, side)), None)
        findings.refuse(
            code,
            f"{share.field}.{fix[0]}" if fix else "modules",
            f"{share.method.label} needs {word} widths that divide by {uneven[0][1]}, and {len(modules)} modules "
            f"({_projections(modules)}) have {some_of(sorted({getattr(item, side) for item in modules}))}, "
            "so vLLM could not load them.",
            f"Set {share.field}.{fix[0]} to {fix[1]}." if fix else f"Add {_projections(modules)} to modules.ignore.",
        )


def _uneven(method: Method, modules: list[Linear], side: str) -> list[tuple[Linear, int]]:
    """The modules whose `rows` or `columns` the method's scheme cannot take, each with the multiple that it needs."""
    scheme = method.treatment().scheme
    multiples = {experts: getattr(scheme.multiples(experts), side) for experts in (False, True)}
    needs = ((linear, multiples[linear.role is Role.EXPERTS]) for linear in modules)
    return [(linear, multiple) for linear, multiple in needs if getattr(linear, side) % multiple]


def _check_calibration(draft: Draft, available: int | None, findings: Findings) -> None:
    spec, context = draft.spec, draft.dimensions.context_length
    calibration = spec.calibration
    if not draft.contents.assignment.needs_calibration:
        unused = SAMPLING_FIELDS | (set() if spec.verify else set(type(calibration).model_fields))
        if given := sorted(calibration.model_dump(exclude_defaults=True).keys() & unused):
            message = f"This build needs no calibration data, so calibration's {some_of(given, 4)} will not be used."
            findings.warn("calibration_unused", "calibration", message, "Remove the unused fields.")
        return
    if context and calibration.max_length > context:
        message = f"Samples of {calibration.max_length:,} tokens exceed the model's context of {context:,}."
        findings.refuse("context_exceeded", "calibration.max_length", message, f"Set it to {context} or less.")

    asked = calibration.samples * calibration.max_length
    # A Hessian from fewer tokens than its width is singular.
    solved = (item for item in draft.quantized if draft.contents.treatments[item.name].algorithm.solver == "gptq")
    widest = max((linear.columns for linear in solved), default=0)
    if asked < widest:
        message = (
            f"{asked:,} calibration tokens are fewer than the widest input, {widest:,}, so its Hessian is singular."
        )
        hint = f"Use at least {ceil_div(widest, calibration.max_length)} samples of this length; 128 or more is usual."
        findings.refuse("too_little_calibration", "calibration.samples", message, hint)
    if available is None:
        return
    held_out = spec.verify.samples * spec.verify.max_length if spec.verify else 0
    needed = least_dataset_tokens(calibration, spec.verify, widest)
    if available < needed:
        message = f"The data set has about {available:,} tokens; calibrating and checking this model needs {needed:,}."
        findings.refuse("too_little_calibration", "calibration.dataset", message, "Add text, or use builtin:python.")
    elif available < asked + held_out:
        message = f"The data set has about {available:,} tokens and the spec asks for {asked + held_out:,}."
        findings.warn(
            "short_dataset", "calibration.dataset", message, "Fewer samples will be used. Add text to avoid it."
        )


def check_template(spec: Spec, template: str, calibration_has_chats: bool, findings: Findings) -> None:
    if calibration_has_chats and not template:
        findings.problems.append(no_chat_template().problem)
    for index, mode in enumerate(spec.evaluate.modes if spec.evaluate else ()):
        # This is only a warning, since vLLM's parsers and some tokenizers read these too.
        if unread := [name for name in mode.chat_template_kwargs if not re.search(rf"\b{re.escape(name)}\b", template)]:
            findings.warn(
                "template_option_unread",
                f"evaluate.modes.{index}.chat_template_kwargs",
                f"No chat template of the model mentions {some_of(unread)}, so in `{mode.name}` it may change nothing.",
                "Use the template's own name for it.",
            )


def _projections(linears: list[Linear]) -> str:
    return ", ".join(sorted({linear.projection for linear in linears}))
