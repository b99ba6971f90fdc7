"""Works out how a checkpoint's names follow from its source's."""

from app.core.audit.findings import Findings
from app.core.model.anatomy import Anatomy
from app.core.model.naming import Namespace, Naming


def infer_naming(source: Anatomy, checkpoint: Anatomy, findings: Findings, lent: bool = False) -> Naming:
    """The namespace that explains most of the names. The config's class must go with it."""
    fitting = [Namespace.WRAPPED if checkpoint.composite else Namespace.TEXT]
    if source.composite == checkpoint.composite:
        fitting.insert(1 if lent else 0, Namespace.SOURCE)  # The first wins a tie, and only a wrapper borrows.
    stems = {name.rpartition(".")[0] for name in checkpoint.roles}

    def explained(namespace: Namespace) -> int:
        naming = Naming(source, namespace)
        renamed = (naming.rename(name, role) for name, role in source.roles.items() if naming.keeps(role))
        return sum(name.rpartition(".")[0] in stems for name in renamed)

    best = max(dict.fromkeys([*fitting, *Namespace]), key=explained)
    if best not in fitting:
        kind = "composite" if checkpoint.composite else "text-only"
        message = (
            f"The config is {kind} ({checkpoint.files.model_type}), but the names are {checkpoint.layers_prefix}*."
        )
        findings.add("namespace_mismatch", message)
    return Naming(source, best)
