"""Holds a job's checkpoint against its plan."""

from dataclasses import dataclass

from app.core.assignment import format_of
from app.core.audit.accounting import Ledger
from app.core.audit.findings import Findings
from app.core.audit.modules import QuantizedModule
from app.core.audit.recipe import Recipe
from app.core.model.naming import Namespace, Naming
from app.core.schemes import Method, Scheme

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

    @property
    def recipe(self) -> Recipe:
        return Recipe.of(self.method.notes())

    @property
    def scheme(self) -> Scheme:
        return self.method.treatment().scheme


def check_promise(
    promise: Promise, ledger: Ledger, packed: list[QuantizedModule], naming: Naming, size: int, findings: Findings
) -> None:
    quantized = {module.source.name for module in ledger.modules if module.parts}
    for name in promise.modules - quantized:
        findings.add_tensor("plan_mismatch", "Planned modules are not quantized", name)
    for name in quantized - promise.modules:
        findings.add_tensor("plan_mismatch", "Modules outside the plan are quantized", name)
    if quantized == promise.modules and len(quantized) != promise.module_count:
        findings.add("plan_mismatch", f"The plan counted {promise.module_count:,} modules, not {len(quantized):,}.")
    scheme = promise.scheme
    for item in packed:
        if item.scheme != scheme:
            summary = f"The plan asked for {scheme}, but modules are stored otherwise"
            findings.add_tensor("plan_mismatch", summary, item.module.saved.name, str(item.scheme))
    if packed and (stored_as := format_of(item.scheme for item in packed)) != promise.format:
        findings.add("plan_mismatch", f"The plan asked for the format `{promise.format}`, but it is `{stored_as}`.")
    # A composite source's own names are the wrapped ones, so compare the names and not their labels.
    planned = Naming(naming.source, promise.namespace)
    if any(planned.rename(item.source.name, item.source.role) != item.saved.name for item in ledger.modules):
        message = f"The plan asked for `{promise.namespace}` names, but they are `{naming.namespace}`."
        findings.add("plan_mismatch", message)
    if abs(size - promise.output_bytes) > SIZE_TOLERANCE * promise.output_bytes:
        findings.add("plan_mismatch", f"The tensors take {size:,} bytes, and the plan said {promise.output_bytes:,}.")
