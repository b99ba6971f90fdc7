"""The plan's decisions, rebuilt from the fetched models."""

from app.core.model.anatomy import dissect
from app.core.model.contents import Contents
from app.core.model.folder import read_folder
from app.core.model.naming import Naming, namespace_for
from app.core.model.selection import select_modules
from workers.steps.context import StepContext


def planned_contents(context: StepContext) -> Contents:
    spec, plan, workspace = context.spec, context.plan, context.workspace
    source = dissect(read_folder(workspace.source))
    wrapper = dissect(read_folder(workspace.wrapper)) if plan.wrapper else None
    naming = Naming(source, namespace_for(source, plan.save_format, spec.modules.text_only))
    return Contents(naming, select_modules(source, spec.modules).quantized, wrapper)
