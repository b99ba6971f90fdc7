"""The verify step on a worker without vLLM."""

import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import app
from app.core.errors import QuantkilnError
from app.core.proof.benchmark import BenchmarkReport, BenchmarkRow, Timing, conclude, row_of
from app.core.proof.kernels import arithmetic_verified
from app.core.proof.verification import Runtime
from app.core.spec.proof import Benchmark
from app.core.workloads import Point, points_of
from workers.steps.context import StepContext
from workers.steps.verify.dequantize import dequantize
from workers.steps.verify.evidence import Baseline
from workers.steps.verify.gate import run_gate
from workers.steps.verify.loading import load_model
from workers.steps.verify.local_model import LocalModel

_NOT_SERVED = "The weights were dequantized and run in transformers. vLLM and the serve command were not tested."
_NOT_SERVING_SPEED = "vLLM's speed. These rows time dequantized weights in transformers, one static batch a point."


def verify_in_transformers(context: StepContext, baseline: Baseline | None) -> None:
    if context.spec.verify or context.spec.benchmark:
        context.warn("This worker has no vLLM, so the checkpoint is checked in transformers. Set QUANTKILN_VLLM.")
        with tempfile.TemporaryDirectory(dir=context.folder) as folder:
            _check(context, baseline, Path(folder))
    if context.spec.evaluate:
        hint = "Install vLLM on the verify pool and retry, or remove `evaluate`."
        raise QuantkilnError("evaluation_needs_vllm", "Coding scores need vLLM, and this worker has none.", hint)


def _check(context: StepContext, baseline: Baseline | None, folder: Path) -> None:
    spec, plan, images = context.spec, context.plan, context.plan.output.has_vision
    context.progress("Loading the checkpoint in transformers")
    began = time.monotonic()
    dequantize(context.workspace.checkpoint, plan, folder)
    model = LocalModel(load_model(context, folder, images, spec.serve.dtype), folder, spec.trust_remote_code, images)
    dtype = str(model.model.dtype).removeprefix("torch.")
    gpus = torch.cuda.device_count()
    runtime = Runtime(
        engine="transformers",
        engine_version=transformers.__version__,
        gpu=torch.cuda.get_device_name() if gpus else None,
        gpu_count=gpus,
        dtype=dtype,
        verified=arithmetic_verified(plan.assignment, kernels=[]),
        versions={"transformers": transformers.__version__, "torch": torch.__version__, "quantkiln": app.__version__},
        startup_seconds=round(time.monotonic() - began, 1),
        notes=[_NOT_SERVED],
    )
    if plan.assignment.kv_cache:
        runtime.notes.append("The KV cache kept 16 or 32 bits, so its FP8 scales were not tested.")
    if spec.serve.dtype not in ("auto", dtype):
        runtime.notes.append(f"It ran in {dtype}, so an overflow in {spec.serve.dtype} would have gone unseen.")
    if spec.verify and baseline:
        without_parsers = "Parsers are part of vLLM, which this worker lacks."
        run_gate(context, spec.verify, baseline, model, runtime, plan.serving.max_model_len, without_parsers)
    if spec.benchmark:
        _benchmark(context, spec.benchmark, model, runtime)


def _benchmark(context: StepContext, benchmark: Benchmark, model: LocalModel, runtime: Runtime) -> None:
    lacking = {
        _NOT_SERVING_SPEED: True,
        "The original's speed, as the comparison needs vLLM.": benchmark.compare_original,
        "Layouts over several GPUs, as they need vLLM.": benchmark.layouts or context.spec.serve.gpus > 1,
    }
    report = BenchmarkReport(
        engine="transformers",
        engine_version=runtime.engine_version,
        tool="transformers generate",
        gpu=runtime.gpu,
        not_measured=[reason for reason, asked in lacking.items() if asked],
    )
    points = points_of(benchmark)
    for index, point in enumerate(points):
        context.progress(f"Benchmarking in transformers: {point.describe()}", index, len(points))
        row = _measure(model, point)
        if runtime.gpu_count:
            row.tokens_per_second_per_gpu = round(row.tokens_per_second / runtime.gpu_count, 1)
        report.rows.append(row)
        context.report("benchmark", conclude(report))


def _measure(model: LocalModel, point: Point) -> BenchmarkRow:
    if point.prompts:
        prompts = [model.tokenizer.encode(point.prompts[0])]
    else:
        ordinary = np.setdiff1d(np.arange(model.tokenizer.vocab_size), list(model.tokenizer.added_tokens_decoder))
        prompts = np.random.default_rng(0).choice(ordinary, (point.concurrency, point.input_tokens)).tolist()
    model.time_tokens(prompts, 2)
    times = model.time_tokens(prompts, point.output_tokens)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    return row_of(point, [Timing(len(prompt), len(times), times[0], gaps) for prompt in prompts], times[-1])
