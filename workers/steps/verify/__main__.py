from workers.steps.context import StepContext, run_step
from workers.steps.verify.evidence import Baseline


def verify(context: StepContext) -> None:
    baseline = Baseline.load(context.workspace) if context.spec.verify else None
    # Imported late, so that a worker with vLLM never loads torch beside it.
    if context.request.vllm:
        from workers.steps.verify.in_vllm import VllmSession

        VllmSession(context).run(baseline)
    else:
        from workers.steps.verify.in_transformers import verify_in_transformers

        verify_in_transformers(context, baseline)


if __name__ == "__main__":
    run_step(verify)
