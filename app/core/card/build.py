"""The card's sections on what was built, how to serve it and how to build it again."""

from collections import defaultdict
from typing import Any

import yaml

from app.core.card.identity import mention
from app.core.card.markdown import bullets, code, facts, fenced, section, table, text
from app.core.datasets.report import CalibrationReport
from app.core.plan.types import AcceptedPlan
from app.core.proof.verification import Verification
from app.core.reports import ExportReport, QuantizationReport
from app.core.schemes import Method
from app.core.serving import build_serve_command
from app.core.serving.command import Difference
from app.core.spec import Spec
from app.core.spec.recipe import SAMPLING_FIELDS
from app.core.text import format_bytes

# These say how one job was run or filed. They change nothing in the checkpoint, and may be private.
_NOT_REBUILT = {"metadata", "priority", "reuse", "publish", "gpus"}
_UNKNOWN_VLLM = "Needs a vLLM that knows this architecture (the lowest such version is not known)"


def model_section(plan: AcceptedPlan, export: ExportReport | None) -> str:
    source, output = plan.source, plan.output
    shape = f"{source.layers} layers of width {source.hidden_size:,}, {_count(source.parameters)} parameters"
    size = export.bytes if export else None
    vision = "included, not quantized" if output.has_vision else None
    if output.language_model_only:
        vision = "none: the config is composite, but it serves text only, with `--language-model-only`"
    values = {
        "Base model": mention(source) + (f" at {code(source.commit[:12])}" if source.commit else ""),
        "Architecture": f"{code(output.architecture or output.model_type)}, {shape}",
        "Experts": f"{source.experts} in each sparse layer" if source.experts else None,
        "Context": f"{source.context_length:,} tokens" if source.context_length else None,
        "Size": f"{_size(size)}, {size / source.bytes:.0%} of the original" if size else "not measured",
        "Original size": f"{_size(source.bytes)} in {text(source.dtype)}",
        "Weight layout": f"{code(output.format)} weights, saved as {code(plan.save_format)}: "
        + ", ".join(map(code, output.prefixes)),
        "Vision weights": vision,
    }
    return section("Model", facts(values))


def recipe_section(
    plan: AcceptedPlan, calibration: CalibrationReport | None, quantization: QuantizationReport | None
) -> str:
    rounded = quantization.rounded_to_nearest if quantization else None
    values = {
        "Method": "; ".join(group.method.describe(bool(plan.source.experts)) for group in plan.assignment.groups),
        "KV cache": "FP8, with a calibrated scale for each layer's keys and values"
        if plan.assignment.kv_cache
        else None,
        "Backend": code(plan.backend),
        "Calibration": _calibration(calibration) if plan.assignment.needs_calibration else "none needed",
        "Quantized": f"{plan.modules.quantized:,} modules, {plan.modules.parameter_share:.1%} of the parameters",
        "Plainly rounded": f"{len(rounded):,} modules, such as {code(rounded[0])}" if rounded else None,
        "Took": f"{quantization.seconds:,.0f} s on {text(quantization.device)}" if quantization else None,
        "Versions": versions(quantization.versions) if quantization else None,
    }
    groups = [
        {
            "Modules": text(group.name.replace("_", " ") if group.name != "lm_head" else "`lm_head`"),
            "Count": f"{group.modules:,}",
            "Parameters": _count(group.parameters),
            "Quantized": "yes" if group.quantized else "no",
            "Why not": text(group.reason or ""),
        }
        for group in plan.modules.groups
    ]
    return section("Recipe", facts(values), _schemes(plan), table(groups))


def serving_section(spec: Spec, plan: AcceptedPlan, verification: Verification | None) -> str:
    command = build_serve_command(spec, plan, spec.publish.repo if spec.publish else ".")
    needs = f"Needs vLLM {text(command.min_vllm)} or later" if command.min_vllm else _UNKNOWN_VLLM
    needs += "".join(f", and {code(package)} installed beside it" for package in command.packages) + "."
    if not spec.publish:
        needs += " Run it in the checkpoint's folder."
    settings = [
        {"Setting": code(setting.render()), "Why": text(setting.reason)}
        for setting in (*command.variables, *command.flags)
    ]
    notes = [text(note) for note in command.notes]
    notes.append(f"Valid tensor-parallel sizes: {', '.join(map(str, plan.tensor_parallel_sizes))}.")
    smallest = {fit.cards: fit.memory_gib for fit in sorted(plan.serving.cards, key=lambda fit: -fit.memory_gib)}
    if fits := [f"{cards} x {memory:g} GiB" for cards, memory in smallest.items() if cards]:
        notes.append(f"Estimated to fit at {plan.serving.max_model_len:,} tokens: {', '.join(fits)}.")
    shown = fenced("sh", command.render(multiline=True))
    return section("Serving", needs, shown, table(settings), bullets(notes), _as_tested(verification))


def rebuild_section(spec: Spec, plan: AcceptedPlan, calibration: CalibrationReport | None) -> str:
    fields = spec.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_REBUILT)
    fields |= plan.model_dump(mode="json", include={"backend", "save_format"})
    fields["method"] = _pinned(plan.method)
    if spec.rules:
        fields["rules"] = [{"match": rule.match, "method": _pinned(rule.method)} for rule in spec.rules]
    unused = set() if plan.assignment.needs_calibration else set(SAMPLING_FIELDS)
    fields["calibration"] = spec.calibration.model_dump(mode="json", exclude_none=True, exclude=unused)
    if calibration:
        fields["calibration"] |= calibration.model_dump(include={"config", "split"}, exclude_none=True)
    if plan.source.commit:
        fields["revision"] = plan.source.commit
    ordered = {name: fields[name] for name in Spec.model_fields if name in fields}
    written = yaml.safe_dump(ordered, sort_keys=False, default_flow_style=None, width=110)
    return section("Rebuild", "Save this as `spec.yaml` and run `quantkiln run spec.yaml`.", fenced("yaml", written))


def versions(by_package: dict[str, str]) -> str:
    return text(", ".join(f"{name} {version}" for name, version in by_package.items()))


def _as_tested(verification: Verification | None) -> str:
    if verification is None or verification.engine != "vllm":
        return "This command has not been verified in vLLM."
    by_reason: defaultdict[str, list[Difference]] = defaultdict(list)
    for difference in verification.differences:
        by_reason[difference.reason].append(difference)
    rows = [
        {
            "Tested with": ", ".join(code(part.tested) for part in parts if part.tested),
            "Without": ", ".join(code(part.published) for part in parts if part.published),
            "Why": text(reason),
        }
        for reason, parts in by_reason.items()
    ]
    return f"The tested command differed:\n\n{table(rows)}" if rows else "It was tested as it stands."


def _schemes(plan: AcceptedPlan) -> str:
    return table(
        [
            {
                "Scheme": scheme.label,
                "Arithmetic": scheme.arithmetic,
                "Modules": f"{scheme.modules:,}",
                "Size": format_bytes(scheme.bytes),
                "Runs natively on": ", ".join(scheme.native_on),
                "Weights only on": ", ".join(scheme.weights_only_on),
            }
            for scheme in plan.schemes
        ]
    )


def _pinned(method: Method) -> dict[str, Any]:
    return method.model_dump(include={"type", "bits"}) | method.model_dump(exclude_defaults=True)


def _calibration(report: CalibrationReport | None) -> str | None:
    if report is None:
        return None
    details = [code(part) for part in (report.config, report.split, report.commit and report.commit[:12]) if part]
    source = code(report.dataset) + (f" ({', '.join(details)})" if details else "")
    chats = ", with chats in the model's own template" if report.kind != "text" else ""
    return f"{report.samples:,} samples of {report.max_length:,} tokens from {source}{chats}"


def _size(count: int) -> str:
    """Cards and the Hub count in decimal units, and GPUs in binary ones."""
    decimal = f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
    return f"{decimal} ({format_bytes(count)})"


def _count(parameters: int) -> str:
    for unit, size in (("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if parameters >= size:
            return f"{parameters / size:.1f}{unit}"
    return str(parameters)
