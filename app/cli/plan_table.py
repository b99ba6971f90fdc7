"""A plan, for people."""

from rich.table import Table

from app.cli.output import facts_table, print_problems, stdout
from app.core.plan.types import Plan
from app.core.text import format_bytes


def describe_recipe(plan: Plan) -> str:
    return f"{plan.assignment.label}, through {plan.backend}, saved as {plan.save_format}"


def print_plan(plan: Plan) -> None:
    if source := plan.source:
        needs = plan.estimate
        facts = facts_table()
        facts.add_row("Model", source.id + (f" at {source.commit[:12]}" if source.commit else ""))
        facts.add_row("Family", f"{source.family}, {_count(source.parameters)} parameters, {source.layers} layers")
        facts.add_row("Recipe", describe_recipe(plan))
        facts.add_row(
            "Quantized", f"{plan.modules.quantized:,} modules, {plan.modules.parameter_share:.1%} of parameters"
        )
        for scheme in plan.schemes:
            others = f", weights only on {', '.join(scheme.weights_only_on)}" if scheme.weights_only_on else ""
            facts.add_row(scheme.label, f"{scheme.modules:,} modules, native on {', '.join(scheme.native_on)}{others}")
        lowest = plan.output and plan.output.min_vllm
        facts.add_row("vLLM", f"{lowest} or later" if lowest else "the lowest version is not known")
        facts.add_row("Size", f"{format_bytes(source.bytes)} -> {format_bytes(needs.output_bytes)}")
        amounts = (("VRAM", needs.vram_bytes), ("RAM", needs.ram_bytes), ("disk", needs.disk_bytes))
        facts.add_row("Job needs", ", ".join(f"{format_bytes(amount)} {name}" for name, amount in amounts))
        facts.add_row("Tensor parallel", ", ".join(map(str, plan.tensor_parallel_sizes)) or "none")
        if serving := plan.serving:
            fits = ", ".join(f"{fit.cards} x {fit.memory_gib:g} GiB" for fit in serving.cards if fit.cards)
            facts.add_row("Serves on", f"{fits or 'no listed GPU'}, at {serving.max_model_len:,} tokens")
        stdout.print(facts, "", _module_table(plan), "", sep="\n")
    print_problems(plan.warnings, "warning", stdout)
    print_problems(plan.problems, "error", stdout)
    if not plan.problems:
        stdout.print("No problems.", style="bold green")


def _module_table(plan: Plan) -> Table:
    table = Table("Group", "Modules", "Parameters", "Treatment", box=None, pad_edge=False)
    table.columns[1].justify = table.columns[2].justify = "right"
    for group in plan.modules.groups:
        treatment = "quantized" if group.quantized else f"kept: {group.reason}"
        style = "green" if group.quantized else None
        table.add_row(group.name, f"{group.modules:,}", _count(group.parameters), treatment, style=style)
    return table


def _count(parameters: int) -> str:
    for suffix, size in (("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if parameters >= size:
            return f"{parameters / size:.1f}{suffix}"
    return str(parameters)
