"""Holds a job's checkpoint against its plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from app.core.assignment import format_of
from app.core.audit.accounting import Ledger
from app.core.audit.findings import Findings
from app.core.audit.modules import QuantizedModule
from app.core.audit.recipe import Recipe
from app.core.audit.smoothing import Smoothing
from app.core.model.naming import Namespace, Naming
from app.core.schemes import Method

SIZE_TOLERANCE = 0.01


@dataclass(frozen=True)
class Promise:
    modules: frozenset[str]  # These are the source's names.
    module_count: int
    format: str
    method: Method
    namespace: Namespace
    output_bytes: int
    rounded_to_nearest: tuple[str, ...] = ()  # The quantizer says that it rounded these instead of solving them.
    ruled: Mapping[str, Method] = field(default_factory=dict)  # These modules get another method than `method`.
    smoothed_sites: frozenset[str] = frozenset()
    has_cache_scales: bool = False


def check_promise(
    promise: Promise, ledger: Ledger, packed: list[QuantizedModule], naming: Naming, size: int, findings: Findings
) -> list[QuantizedModule]:
    """The result has the plan's recipes, so that a config cannot claim wider limits than were asked for."""
    quantized = {module.source.name for module in ledger.modules if module.parts}
    for name in promise.modules - quantized:
        findings.add_tensor("plan_mismatch", "Planned modules are not quantized", name)
    for name in quantized - promise.modules:
        findings.add_tensor("plan_mismatch", "Modules outside the plan are quantized", name)
    if quantized == promise.modules and len(quantized) != promise.module_count:
        findings.add("plan_mismatch", f"The plan counted {promise.module_count:,} modules, not {len(quantized):,}.")
    packed = [_as_planned(item, promise, findings) for item in packed]
    if packed and (stored_as := format_of(item.scheme for item in packed)) != promise.format:
        findings.add("plan_mismatch", f"The plan asked for the format `{promise.format}`, but it is `{stored_as}`.")
    # A composite source's own names are the wrapped ones, so compare the names and not their labels.
    planned = Naming(naming.source, promise.namespace)
    if any(planned.rename(item.source.name, item.source.role) != item.saved.name for item in ledger.modules):
        message = f"The plan asked for `{promise.namespace}` names, but they are `{naming.namespace}`."
        findings.add("plan_mismatch", message)
    if abs(size - promise.output_bytes) > SIZE_TOLERANCE * promise.output_bytes:
        findings.add("plan_mismatch", f"The tensors take {size:,} bytes, and the plan said {promise.output_bytes:,}.")
    return packed


def check_additions_promised(
    promise: Promise, smoothing: Smoothing, has_cache_scales: bool, findings: Findings
) -> None:
    for name in promise.smoothed_sites ^ smoothing.factors.keys():
        findings.add_tensor("plan_mismatch", "The plan and the checkpoint disagree on what is smoothed", name)
    if has_cache_scales != promise.has_cache_scales:
        findings.add("plan_mismatch", "The plan and the checkpoint disagree on whether the KV cache is quantized.")


def _as_planned(item: QuantizedModule, promise: Promise, findings: Findings) -> QuantizedModule:
    method = promise.ruled.get(item.module.source.name, promise.method)
    scheme, recipe = method.treatment().scheme, Recipe.of(method.notes())
    if item.scheme != scheme:
        summary = f"The plan asked for {scheme}, but modules are stored otherwise"
        findings.add_tensor(
            "plan_mismatch", summary, item.module.saved.name, f"{item.scheme}, {item.scheme.arithmetic}"
        )
    if item.recipe != recipe:
        findings.add("plan_mismatch", f"The plan asked for {recipe}, but the config declares {item.recipe}.")
    return replace(item, recipe=recipe)
