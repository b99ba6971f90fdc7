"""Run the planned backend, and report what it did."""

import os
import sysconfig
import time
from importlib import import_module
from importlib.metadata import version
from types import ModuleType

from app.core.backends import Backend
from app.core.reports import QuantizationReport
from workers.steps.context import StepContext

_BACKENDS = {"gptqmodel": "with_gptqmodel", "llmcompressor": "with_llmcompressor", "stream": "stream"}


def load_backend(backend: Backend) -> ModuleType:
    """Call this before importing torch: GPTQModel configures its allocator."""
    # gptqmodel 7.6 reads this at import, and crashes on two cores without it.
    if len(os.sched_getaffinity(0)) < 4:
        os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    # It also compiles its packer with ninja, which is beside Python even when the environment is not activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    return import_module(f"{__package__}.{_BACKENDS[backend]}")


def quantize(context: StepContext, batch_size: int | None = None) -> None:
    """`batch_size` replaces the one that is fitted to the device."""
    started, backend = time.monotonic(), context.plan.backend
    context.progress(f"Loading the {backend} backend")
    implementation = load_backend(backend)

    import torch

    from workers.steps.quantize.task import prepare_task

    task = prepare_task(context, batch_size)
    context.workspace.packed.mkdir(exist_ok=True)
    outcome = implementation.quantize(task)
    if rounded := outcome.rounded_to_nearest:
        context.warn(f"{len(rounded)} modules were rounded to nearest instead of solved, such as {rounded[0]}.")
    on_gpu = task.device.type == "cuda"
    report = QuantizationReport(
        backend=backend,
        device=torch.cuda.get_device_name() if on_gpu else "cpu",
        batch_size=outcome.batch_size or task.batch_size or None,
        peak_vram_bytes=torch.cuda.max_memory_allocated() if on_gpu else None,
        seconds=round(time.monotonic() - started, 1),
        versions={name: version(name) for name in ("torch", "transformers", *outcome.packages)},
        rounded_to_nearest=rounded,
        resumed_layers=outcome.resumed_layers,
        activations_on_device=outcome.activations_on_device,
    )
    context.report("quantization", report)
