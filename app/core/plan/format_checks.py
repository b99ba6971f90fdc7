"""Can the checkpoint be saved as asked?"""

from app.core.families import FAMILIES
from app.core.model.anatomy import Role
from app.core.model.dimensions import dimensions_of
from app.core.model.naming import Namespace
from app.core.plan.draft import Draft
from app.core.plan.findings import Findings


def check_save_format(draft: Draft, findings: Findings) -> None:
    family, model_type = draft.source.family, draft.source.files.model_type
    if draft.save_format == "full_wrapper" and family.wrapper is None:
        wrapped = " and ".join(other.name for other in FAMILIES if other.wrapper)
        message = f"full_wrapper is for {wrapped} only, and this model's type is `{model_type}`."
        findings.refuse("full_wrapper_unsupported", "save_format", message, "Use save_format: native or auto.")
    elif draft.wrapper is not None:
        _check_wrapper(draft, findings)
    if draft.contents.naming.namespace is Namespace.TEXT and family.text_architecture is None:
        message = f"The class of the language model inside `{model_type}` is not known."
        findings.refuse("text_only_unsupported", "modules.text_only", message, "Remove modules.text_only.")


def _check_wrapper(draft: Draft, findings: Findings) -> None:
    wrapper, family = draft.wrapper, draft.source.family
    assert wrapper is not None
    if draft.save_format != "full_wrapper":
        message = "wrapper_from applies only to full_wrapper, and this checkpoint would be saved as native."
        findings.refuse(
            "wrapper_unused", "wrapper_from", message, "Set save_format: full_wrapper, or remove wrapper_from."
        )
        return
    hidden = dimensions_of(wrapper).hidden
    if wrapper.family is not family or not wrapper.composite or not wrapper.tensors_of(Role.VISION):
        reason = f"it is `{wrapper.files.model_type}`, not a composite {family.name} model with vision weights"
    elif hidden != draft.dimensions.hidden:
        reason = f"its hidden size is {hidden} and the source's is {draft.dimensions.hidden}"
    elif not any(item.lent for item in draft.contents.carried.values()):
        reason = "the source already has all that it could lend"
    else:
        return
    message = f"{draft.spec.wrapper_from} cannot wrap this model: {reason}."
    hint = "Name the composite model that the source was taken from, or remove wrapper_from."
    findings.refuse("wrapper_mismatch", "wrapper_from", message, hint)
