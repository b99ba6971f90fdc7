"""The gate between export and upload: the checkpoint against its source and its plan."""

from app.core.audit.promise import Promise
from app.core.audit.run import audit
from app.core.errors import QuantkilnError
from workers.steps.contents import planned_contents
from workers.steps.context import StepContext, run_step

_PROGRESS_EVENTS = 20


def audit_checkpoint(context: StepContext) -> None:
    workspace, plan = context.workspace, context.plan
    contents = planned_contents(context)
    quantization = context.earlier_reports.quantization
    promise = Promise(
        modules=frozenset(linear.name for linear in contents.quantized),
        module_count=plan.modules.quantized,
        format=plan.output.format,
        method=plan.method,
        ruled={name: method for name, method in contents.methods.items() if method != plan.method},
        smoothed_sites=frozenset(site.name for site in contents.sites),
        has_cache_scales=bool(plan.assignment.kv_cache),
        namespace=contents.naming.namespace,
        output_bytes=plan.estimate.output_bytes,
        rounded_to_nearest=tuple(quantization.rounded_to_nearest if quantization else ()),
    )

    def show(done: int, total: int) -> None:
        if done == total or done % (total // _PROGRESS_EVENTS + 1) == 0:
            context.progress("Comparing tensors with the source", done, total)

    wrapper = workspace.wrapper if plan.wrapper else None
    report = audit(workspace.checkpoint, workspace.source, wrapper=wrapper, promise=promise, progress=show)
    context.report("audit", report)
    errors = [finding for finding in report.findings if finding.severity == "error"]
    for finding in report.findings[len(errors) :]:
        context.warn(finding.message)
    if errors:
        others = f" The audit report has {len(errors) - 1} more." if len(errors) > 1 else ""
        raise QuantkilnError("audit_failed", errors[0].message + others, errors[0].hint)


if __name__ == "__main__":
    run_step(audit_checkpoint)
