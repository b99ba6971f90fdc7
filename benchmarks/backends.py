"""The stream backend against the libraries, on one GPU, from the source's files to the saved checkpoint.

    python -m benchmarks.backends WORK_FOLDER [--only TEXT]... [--profile]

Every run has its own process. They all start cold together, then take the GPU in turn for a warm, timed run.
The `full` runs need 100 GB under WORK_FOLDER, or under --models for the sources, which is best in memory.
"""

import argparse
import hashlib
import json
import os
import resource
import select
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

NVFP4 = {"method": "nvfp4"}
GPTQ = {"method": {"qep": False}}  # As the libraries do it.
MLP_GPTQ = GPTQ | {"modules": {"preset": "mlp_only"}}
TOKENS = {"dense": (256, 2048), "moe": (512, 1024)}
WARM_UP_LAYERS = 2
COLD_LIMIT_SECONDS = 300


@dataclass(frozen=True, eq=False)
class Run:
    case: str
    shape: str
    layers: int
    spec: dict[str, Any]
    backend: str
    batch_size: int | None = None  # None: the one that Quantkiln chooses.
    library_defaults: bool = False  # But for the batch size.
    card_gib: int | None = None
    limit_seconds: int = 150

    @property
    def name(self) -> str:
        settings = [f"batch{self.batch_size}" if self.batch_size else "", "defaults" * self.library_defaults]
        return "-".join(filter(None, [self.case, self.backend, *settings, self.card_gib and f"{self.card_gib}gib"]))


moe_nvfp4, mlp_gptq = partial(Run, "moe-nvfp4", "moe", 4, NVFP4), partial(Run, "mlp-gptq", "dense", 4, MLP_GPTQ)
moe_gptq = partial(Run, "moe-gptq", "moe", 2, GPTQ, limit_seconds=30)
RUNS = [
    moe_nvfp4("stream"),
    moe_nvfp4("stream", card_gib=15),
    moe_gptq("stream"),
    moe_nvfp4("llmcompressor", 64, library_defaults=True),
    moe_nvfp4("llmcompressor", 64),
    moe_nvfp4("llmcompressor", 128),
    Run("full-moe-nvfp4", "moe", 49, NVFP4, "stream", card_gib=15),
    moe_gptq("llmcompressor", 64),
    moe_gptq("gptqmodel", 32),
    mlp_gptq("stream"),
    Run("mlp-qep", "dense", 4, MLP_GPTQ | {"method": {"qep": True}}, "stream"),
    mlp_gptq("llmcompressor", 16),
    mlp_gptq("gptqmodel", 8),
    Run("full-mlp-gptq", "dense", 32, MLP_GPTQ, "stream"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", type=Path, help="where the random models are written; default: WORK_FOLDER")
    parser.add_argument("--only", action="append", help="runs whose name starts with this")
    parser.add_argument("--profile", action="store_true", help="log the kernels that the stream backend spends on")
    parser.add_argument("--child", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.models = options.models or options.work
    if options.child is not None:
        measure(RUNS[options.child], options)

    from benchmarks.random_models import config_of, write_model

    def ensure_model(shape: str, layers: int) -> None:
        if not (folder := options.models / f"{shape}-{layers}").exists():
            write_model(config_of(shape, layers), folder)

    options.work.mkdir(parents=True, exist_ok=True)
    runs = [run for run in RUNS if run.name.startswith(tuple(options.only or [""]))]
    for run in runs:
        ensure_model(run.shape, WARM_UP_LAYERS)
    children = {run: _start(run, options) for run in runs}
    for run in runs:
        if not run.case.startswith("full"):
            ensure_model(run.shape, run.layers)
    cold: dict[Run, dict[str, Any]] = {}
    for run, child in children.items():
        # DeltaNet's kernels compile for minutes on the CPU, so the other shape does not wait for them.
        for other in runs:
            if other.shape == run.shape and other not in cold:
                cold[other] = _answer(children[other], COLD_LIMIT_SECONDS)
        warm = {}
        if "cold_seconds" in cold[run]:
            ensure_model(run.shape, run.layers)
            child.stdin.close()
            warm = _answer(child, run.limit_seconds)
        child.kill()
        child.wait()
        shutil.rmtree(options.work / run.name, ignore_errors=True)
        if run.case.startswith("full"):
            shutil.rmtree(options.models / f"{run.shape}-{run.layers}", ignore_errors=True)
        print(json.dumps({"run": run.name, "layers": run.layers} | cold[run] | warm), flush=True)


def _start(run: Run, options: argparse.Namespace) -> subprocess.Popen:
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--child", str(RUNS.index(run))]
    with (options.work / f"{run.name}.log").open("w") as log:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)


def _answer(child: subprocess.Popen, seconds: float) -> dict[str, Any]:
    if not select.select([child.stdout], [], [], max(seconds, 0))[0]:
        return {"unfinished_after_seconds": round(seconds)}
    return json.loads(child.stdout.readline() or '{"failed": "see its log"}')


def measure(run: Run, options: argparse.Namespace) -> None:
    started = time.monotonic()
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The libraries flood standard output.
    folder = (options.work / run.name).resolve()
    import numpy as np

    from benchmarks.harness import build, prepare
    from workers.steps.quantize.step import load_backend

    backend = load_backend(run.backend)
    import torch

    if run.library_defaults:
        oneshot = backend.oneshot
        backend.oneshot = lambda **given: oneshot(
            **given | {"propagate_error": True, "sequential_offload_device": "cpu"}
        )
    if run.card_gib:
        torch.cuda.set_per_process_memory_fraction(run.card_gib * 2**30 / torch.cuda.mem_get_info()[1])
    samples, length = TOKENS[run.shape]
    tokens = np.random.default_rng(0).integers(3, 10_000, (samples, length))

    def context_for(shape: str, layers: int, spec: dict[str, Any], tokens: np.ndarray) -> Any:
        model = str((options.models / f"{shape}-{layers}").resolve())
        return prepare({"model": model, "backend": run.backend, **spec}, tokens, folder)

    # Solving 384 experts would take the libraries minutes, and compiles nothing that the dense layer does not.
    spared = {"modules": {"ignore": ["experts"]}} if run.case == "moe-gptq" and run.backend != "stream" else {}
    build(context_for(run.shape, WARM_UP_LAYERS, run.spec | spared, tokens[:8]), batch_size=4)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    print(json.dumps({"cold_seconds": round(time.monotonic() - started, 1)}), file=answers, flush=True)

    sys.stdin.read()
    context = context_for(run.shape, run.layers, run.spec, tokens)
    if options.profile and run.backend == "stream" and not run.card_gib and not run.case.startswith("full"):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            seconds = build(context, run.batch_size)
        print(
            profile.key_averages().table(sort_by="device_time_total", row_limit=20, max_name_column_width=90),
            flush=True,
        )
    else:
        seconds = build(context, run.batch_size)
    report = context.reports["quantization"]
    result = {
        "seconds": round(seconds, 1),
        "export_seconds": context.reports["export"]["seconds"],
        "batch_size": report["batch_size"],
        "peak_vram_gib": round(report["peak_vram_bytes"] / 2**30, 2),
        "peak_ram_gib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2),
        "device": report["device"],
    }
    if run.case == "moe-nvfp4":
        result["weights_sha256"] = _digest_of_weights(context.workspace.checkpoint)
    print(json.dumps(result), file=answers, flush=True)
    os._exit(0)


def _digest_of_weights(checkpoint: Path) -> str:
    """Of all but the activation scales, so that it must be the same for every backend."""
    from tests.support.steps import tensor_bytes

    digest = hashlib.sha256()
    for name, data in sorted(tensor_bytes(checkpoint).items()):
        if not name.endswith(".input_global_scale"):
            digest.update(data)
    return digest.hexdigest()[:16]


if __name__ == "__main__":
    main()
