"""Can the recipe be carried out, and will vLLM load what it makes?"""

import re
from collections import defaultdict

from app.core.datasets.options import least_dataset_tokens, no_chat_template
from app.core.model.anatomy import Linear, Role
from app.core.plan.backends import backend_obstacles
from app.core.plan.draft import Draft, situation_of
from app.core.plan.findings import Findings, within
from app.core.schemes import Method
from app.core.spec import Spec
from app.core.text import some_of


def check_recipe(draft: Draft, calibration_tokens: int | None, findings: Findings) -> None:
    findings.problems += draft.selection.problems
    _check_method(draft, findings)
    _check_selection(draft, findings)
    _check_widths(draft, findings)
    _check_calibration(draft, calibration_tokens, findings)


def _check_method(draft: Draft, findings: Findings) -> None:
    findings.problems += backend_obstacles(draft.spec, draft.source.family, draft.backend)
    cautions = draft.spec.method.cautions(situation_of(draft.backend, draft.quantized))
    findings.warnings += [within("method", caution) for caution in cautions]


def _check_selection(draft: Draft, findings: Findings) -> None:
    if not draft.quantized:
        hint = (
            "Loosen modules.ignore."
            if draft.selection.ignored
            else "Choose a model with attention and MLP projections."
        )
        findings.refuse("nothing_to_quantize", "modules", "No module would be quantized.", hint)
    quantized: defaultdict[str, list[Linear]] = defaultdict(list)
    for linear in draft.selection.quantized:
        quantized[linear.fused_name].append(linear)
    split = {linear.fused_name: linear for linear in draft.selection.ignored if linear.fused_name in quantized}
    if split:
        fused, left_out = next(iter(split.items()))
        findings.refuse(
            "partly_quantized_fused_layer",
            "modules.ignore",
            f"vLLM loads {some_of(split, 2)} as one layer each, in one precision, but {left_out.name} is ignored and "
            f"{quantized[fused][0].name} is not.",
            "Ignore all of the group or none: q/k/v, gate/up, qkv/z, or all the experts of a layer.",
        )


def _check_widths(draft: Draft, findings: Findings) -> None:
    method, modules = draft.method, draft.quantized
    scheme = method.treatment().scheme
    if uneven := _uneven(method, modules, "columns"):
        variants = ((name, value) for name, value in method.finer_variants())
        fix = next(
            (item for item in variants if not _uneven(method.model_copy(update=dict([item])), modules, "columns")), None
        )
        findings.refuse(
            "group_size_mismatch",
            "method.group_size",
            f"Group size {scheme.group_size} does not divide the input width "
            f"{some_of(sorted({item.columns for item in uneven}))} "
            f"of {len(uneven)} modules ({_projections(uneven)}), so vLLM could not load them.",
            f"Set method.{fix[0]} to {fix[1]}." if fix else f"Add {_projections(uneven)} to modules.ignore.",
        )
    if narrow := _uneven(method, modules, "rows"):
        multiple = scheme.multiples(narrow[0].role is Role.EXPERTS).rows
        message = f"{narrow[0].name} has {narrow[0].rows} outputs; {method.title} packs them in {multiple}s."
        findings.refuse("output_width_mismatch", "modules", message, f"Add {_projections(narrow)} to modules.ignore.")


def _uneven(method: Method, modules: list[Linear], side: str) -> list[Linear]:
    scheme = method.treatment().scheme
    return [
        item for item in modules if getattr(item, side) % getattr(scheme.multiples(item.role is Role.EXPERTS), side)
    ]


def _check_calibration(draft: Draft, available: int | None, findings: Findings) -> None:
    spec, context = draft.spec, draft.dimensions.context_length
    calibration = spec.calibration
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
        hint = f"Use at least {-(-widest // calibration.max_length)} samples of this length; 128 or more is usual."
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
