"""What the plan's assignment puts into the checkpoint, in terms of the fetched models' tensors."""

from app.core.assignment import Assignment, Group
from app.core.model.anatomy import dissect
from app.core.model.contents import Contents
from app.core.model.folder import read_folder
from app.core.model.naming import Naming, namespace_for
from app.core.model.selection import fused_layers, select_modules
from workers.steps.context import StepContext


def planned_contents(context: StepContext) -> Contents:
    spec, plan, workspace = context.spec, context.plan, context.workspace
    source = dissect(read_folder(workspace.source))
    wrapper = dissect(read_folder(workspace.wrapper)) if plan.wrapper else None
    naming = Naming(source, namespace_for(source, plan.save_format, spec.modules.text_only))
    assignment = plan.assignment
    if assignment.groups[0].layers is None:  # The job was planned before plans had assignments.
        layers = fused_layers(select_modules(source, spec.modules).quantized)
        assignment = Assignment(groups=[Group(method=plan.method, layers=layers)])
    return Contents(naming, assignment, wrapper)
