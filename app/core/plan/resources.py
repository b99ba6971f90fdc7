"""Hold a plan against workers. The planner and the scheduler ask the same question."""

from collections.abc import Sequence

from app.core.hardware import Stage, WorkerFacts
from app.core.plan.findings import Findings
from app.core.plan.proof_checks import gpus_for_verify
from app.core.plan.types import Plan
from app.core.plan.versions import is_older, oldest_version
from app.core.spec import Spec
from app.core.text import format_bytes


def gpus_needed(spec: Spec, stage: Stage) -> int:
    """The most that the stage takes. Quantizing needs them all; verifying tests a smaller layout on fewer."""
    return spec.gpus if stage is Stage.QUANTIZE else gpus_for_verify(spec)


def shortfall(spec: Spec, plan: Plan, worker: WorkerFacts) -> str | None:
    """Why a worker cannot hold its pool's stage of this job."""
    needs, count = plan.estimate, gpus_needed(spec, worker.pool)
    if lacking := _missing_tool(spec, plan, worker):
        return lacking
    if worker.pool is Stage.QUANTIZE:
        vram, ram, disk = needs.vram_bytes, needs.ram_bytes, needs.disk_bytes
    else:
        count = min(spec.serve.tensor_parallel_size, max(len(worker.gpus), 1))
        vram, ram, disk = needs.serve_bytes // count, 0, needs.output_bytes
        if spec.needs_original and plan.source and plan.source.commit:
            disk += plan.source.bytes
    if not worker.gpus and count == 1:
        ram += vram
    elif len(worker.gpus) < count:
        return f"needs {count} GPUs, and the worker has {len(worker.gpus)}"
    elif (smallest := sorted(gpu.memory_bytes for gpu in worker.gpus)[-count]) < vram:
        return f"needs {format_bytes(vram)} of GPU memory, and the worker has {format_bytes(smallest)}"
    for name, needed, present in (("RAM", ram, worker.ram_bytes), ("free disk", disk, worker.disk_bytes)):
        if needed > present:
            return f"needs {format_bytes(needed)} of {name}, and the worker has {format_bytes(present)}"
    return None


def check_workers(spec: Spec, plan: Plan, workers: Sequence[WorkerFacts], findings: Findings) -> None:
    """A pool with no workers yet refuses nothing: the job waits for one."""
    for stage in Stage if spec.needs_verify_stage else (Stage.QUANTIZE,):
        reasons = [shortfall(spec, plan, worker) for worker in workers if worker.pool is stage]
        if reasons and all(reasons):
            message = f"No {stage} worker can take this job: it {reasons[0]}."
            findings.refuse("no_worker_fits", None, message, f"Start a {stage} worker that has it, or ask for less.")


def check_versions(written_by: object, workers: Sequence[WorkerFacts], findings: Findings) -> None:
    reader = oldest_version(workers, Stage.VERIFY, "vllm:transformers")
    if reader and isinstance(written_by, str) and is_older(reader, ".".join(written_by.split(".")[:2])):
        message = f"The model's config was written by transformers {written_by}, and vLLM's environment has {reader}."
        findings.warn(
            "transformers_older", "model", message, "If vLLM misreads the config, upgrade transformers there."
        )


def _missing_tool(spec: Spec, plan: Plan, worker: WorkerFacts) -> str | None:
    if worker.pool is Stage.QUANTIZE:
        package = "gptqmodel" if plan.backend == "gptqmodel" else "llmcompressor"  # The stream backend uses it too.
        return None if package in worker.versions else f"needs {package}, and the worker has none"
    if lacking := _cannot_serve(plan, worker):
        return lacking
    if spec.evaluate and not worker.sandbox:
        return "needs a sandbox (bubblewrap) for `evaluate`, and the worker has none"
    if spec.evaluate and "vllm" not in worker.versions:
        return "needs vLLM for `evaluate`, and the worker has none"
    if spec.publish and not worker.can_publish:
        return "needs QUANTKILN_PUBLISH_TOKEN for `publish`, and the worker has none"
    return None


def _cannot_serve(plan: Plan, worker: WorkerFacts) -> str | None:
    if not (vllm := worker.versions.get("vllm")):
        return None  # The checkpoint is then decoded and checked in transformers, which takes any scheme.
    floors = [plan.output.min_vllm if plan.output else None, *(scheme.min_vllm for scheme in plan.schemes)]
    for lowest in filter(None, floors):
        if is_older(vllm, lowest):
            return f"needs vLLM {lowest} or later, and the worker has {vllm}"
    for scheme in plan.schemes if worker.gpus else ():
        if all(gpu.capability and not scheme.runs_on(gpu.capability) for gpu in worker.gpus):
            generations = ", ".join([*scheme.weights_only_on, *scheme.native_on])
            return f"needs a GPU that runs {scheme.label} ({generations}), and the worker has {worker.gpus[0].name}"
    return None
