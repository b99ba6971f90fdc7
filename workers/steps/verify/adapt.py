"""Fit the published serve command to this worker, changing as little as possible."""

import json
from dataclasses import dataclass

from app.core.protocol import StepRequest
from app.core.serving import Setting
from app.core.serving.builder import Adaptation
from app.core.spec.proof import UNIFIED_MEMORY_SHARE, Layout
from app.core.workloads import benchmark_context

HOST = "127.0.0.1"
SERVED_NAME = "model-under-test"
_PROBE_CONTEXT = 4096  # An image can take over a thousand tokens.


@dataclass
class Concessions:
    """What had to be given up before vLLM would start."""

    without_parsers: str | None = None  # This holds the reason.
    without_weight_tracking: bool = False


def layout_here(request: StepRequest) -> Layout:
    """The spec's layout, or the nearest that this worker has the GPUs for."""
    wanted, gpus = request.spec.serve.layout, max(len(request.gpus), 1)
    if wanted.gpus <= gpus:
        return wanted
    most = min(gpus, wanted.tensor_parallel_size)
    size = max((size for size in request.plan.tensor_parallel_sizes if size <= most), default=1)
    return Layout(tensor_parallel_size=size, data_parallel_size=min(gpus // size, wanted.data_parallel_size))


def context_here(request: StepRequest, layout: Layout) -> int:
    """A context that the spec states is put to the test, but only on the GPUs that it was meant for."""
    spec, published = request.spec, request.plan.serving.max_model_len
    if spec.serve.max_model_len and request.gpus and layout == spec.serve.layout:
        return published
    needed = max(
        _PROBE_CONTEXT,
        spec.verify.max_length + 1 if spec.verify else 0,
        benchmark_context(spec.benchmark) if spec.benchmark else 0,
        spec.evaluate.context_tokens + _PROBE_CONTEXT if spec.evaluate else 0,
    )
    return min(published, needed)


def adapt(request: StepRequest, layout: Layout, port: int, concessions: Concessions) -> Adaptation:
    serve, gpus = request.spec.serve, len(request.gpus)
    changes: dict[str, tuple[object, str]] = {
        "max_model_len": (context_here(request, layout), "The checks need no more, and a longer context may not fit.")
    }
    if layout != serve.layout:
        reason = f"The worker has {gpus or 'no'} GPU{'' if gpus == 1 else 's'}, so it ran {layout.describe()}."
        changes |= {name: (value, reason) for name, value in layout}
    if not gpus:
        changes["enforce_eager"] = (True, "On a CPU, compiling takes longer than the checks.")
    if any(gpu.unified_memory for gpu in request.gpus) and not serve.gpu_memory_utilization:
        changes["gpu_memory_utilization"] = (UNIFIED_MEMORY_SHARE, "The worker's GPU shares its memory with the host.")
    if concessions.without_parsers:
        reason = "The worker's vLLM could not load the family's parsers."
        changes |= dict.fromkeys(("tool_call_parser", "reasoning_parser"), (None, reason))

    private = "The test server is private to its job."
    tracking = Setting(
        name="--model-loader-extra-config",
        value=json.dumps({"enable_weights_track": True}),
        reason="Fails on a weight that the checkpoint lacks, which vLLM otherwise leaves uninitialized.",
    )
    flags = (
        *([] if concessions.without_weight_tracking else [tracking]),
        Setting(name="--served-model-name", value=SERVED_NAME, reason=private),
        Setting(name="--host", value=HOST, reason=private),
        Setting(name="--port", value=str(port), reason=private),
    )
    variables = (
        Setting(name="VLLM_HOST_IP", value=HOST, reason=private),
        Setting(name="VLLM_NO_USAGE_STATS", value="1", reason=private),
    )
    return Adaptation(changes, flags, variables)
