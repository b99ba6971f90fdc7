"""What a spec's serving and benchmark options need, and where they contradict each other or the model."""

from collections.abc import Iterator

from packaging.version import Version

from app.core.errors import Problem
from app.core.plan.types import Plan
from app.core.spec import Spec
from app.core.spec.proof import FIXED_KV_CACHE_SINCE_VLLM
from app.core.workloads import benchmark_context


def gpus_for_verify(spec: Spec) -> int:
    """The most GPUs that the verify stage can use. With fewer it tests a smaller layout, and says so."""
    compared = spec.benchmark.layouts if spec.benchmark else []
    return max(layout.gpus for layout in (spec.serve.layout, *compared))


def serving_problems(spec: Spec, plan: Plan) -> list[Problem]:
    """Takes a plan that is still being made, and checks what its filled parts allow."""
    return [*_serve_problems(spec), *_benchmark_problems(spec, plan), *_evaluate_problems(spec, plan)]


def _serve_problems(spec: Spec) -> Iterator[Problem]:
    serve = spec.serve
    too_old = serve.vllm_version and Version(serve.vllm_version) < Version(FIXED_KV_CACHE_SINCE_VLLM)
    if serve.kv_cache_memory_bytes and too_old:
        yield Problem(
            code="vllm_too_old",
            message=f"vLLM {serve.vllm_version} cannot fix the size of its KV cache.",
            hint=f"Serve with vLLM {FIXED_KV_CACHE_SINCE_VLLM} or later, or use serve.gpu_memory_utilization instead.",
            field="serve.kv_cache_memory_bytes",
        )


def _benchmark_problems(spec: Spec, plan: Plan) -> Iterator[Problem]:
    if spec.benchmark is None:
        return
    if plan.serving and (needed := benchmark_context(spec.benchmark)) > plan.serving.max_model_len:
        yield Problem(
            code="benchmark_exceeds_context",
            message=f"The benchmark's longest request needs {needed:,} tokens, and the served context is "
            f"{plan.serving.max_model_len:,}.",
            hint="Raise serve.max_model_len, shorten benchmark.input_tokens or output_tokens, or drop a workload.",
            field="benchmark",
        )
    for index, layout in enumerate(spec.benchmark.layouts):
        if plan.tensor_parallel_sizes and layout.tensor_parallel_size not in plan.tensor_parallel_sizes:
            yield Problem(
                code="invalid_layout",
                message=f"This checkpoint cannot be split over {layout.tensor_parallel_size} GPUs.",
                hint=f"Use one of {', '.join(map(str, plan.tensor_parallel_sizes))}.",
                field=f"benchmark.layouts.{index}.tensor_parallel_size",
            )


def _evaluate_problems(spec: Spec, plan: Plan) -> Iterator[Problem]:
    if spec.evaluate and plan.serving and spec.evaluate.context_tokens > plan.serving.max_model_len:
        yield Problem(
            code="evaluation_exceeds_context",
            message=f"A coding task and its longest answer need {spec.evaluate.context_tokens:,} tokens, and the "
            f"served context is {plan.serving.max_model_len:,}.",
            hint="Raise serve.max_model_len, or lower evaluate.max_tokens.",
            field="evaluate.max_tokens",
        )
