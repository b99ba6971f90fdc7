"""A finished job's spec, plan and reports, with made-up figures."""

from app.core.plan.types import AcceptedPlan
from app.core.spec import parse_spec

COMMIT = "0123456789" * 4
TIMES = {"p50": 9.5, "p95": 20, "p99": 1234.5}


def plan(**source):
    fields = {
        "source": {
            "id": "org/Base-9B", "commit": COMMIT, "fingerprint": COMMIT, "license": "apache-2.0",
            "model_type": "llama",
            "architecture": "LlamaForCausalLM", "family": "Llama", "dtype": "BF16", "parameters": 9 * 10**9,
            "bytes": 18 * 10**9, "layers": 32, "hidden_size": 4096, "experts": 0, "context_length": 8192,
        } | source,
        "method": {"type": "gptq", "group_size": 128}, "backend": "gptqmodel", "save_format": "native",
        "output": {
            "format": "gptq", "model_type": "llama", "architecture": "LlamaForCausalLM", "has_vision": False,
            "prefixes": ["model.layers.*", "lm_head.*"], "language_model_only": False, "min_vllm": "0.11",
        },
        "modules": {"quantized": 96, "parameter_share": 0.54, "groups": [
            {"name": "mlp", "quantized": True, "modules": 96, "parameters": 5 * 10**9, "example": "x"},
            {"name": "lm_head", "quantized": False, "modules": 1, "parameters": 10**9, "reason": "Logits.",
             "example": "y"},
        ]},
        "tensor_parallel_sizes": [1, 2, 4],
        "serving": {"max_model_len": 8192, "kv_cache_bytes": 1, "cards": [{"memory_gib": 12, "cards": 2}]},
    }  # fmt: skip
    return AcceptedPlan.model_validate(fields)


def spec(**fields):
    return parse_spec({"model": "org/Base-9B"} | fields)


def point(concurrency, rate, **fields):
    return {
        "concurrency": concurrency, "requests": 2, "input_tokens": 32, "output_tokens": 256, "tokens_per_second": rate,
        "tokens_per_second_per_request": rate / concurrency, "ttft_ms": TIMES, "itl_ms": TIMES,
    } | fields  # fmt: skip


def score(subject, failed):
    return {
        "subject": subject, "suite": "humaneval_plus", "mode": "greedy", "temperature": 0, "max_tokens": 768,
        "tasks": 10, "suite_tasks": 164, "passed": 10 - len(failed), "pass_at_1": 1 - len(failed) / 10,
        "interval": [0.49, 0.94], "base_pass_at_1": 0.9, "failed_tasks": failed, "chat_template_kwargs": {},
    }  # fmt: skip


def reports(**verification):
    two = {"tensor_parallel_size": 2}
    return {
        "calibration": {
            "dataset": "allenai/c4", "config": "en", "split": "train", "commit": COMMIT, "kind": "text", "samples": 200,
            "max_length": 1024, "tokens": 204_800, "seed": 0, "sha256": "0",
        },
        "quantization": {
            "backend": "stream", "device": "H100", "batch_size": 8, "peak_vram_bytes": 2**33, "seconds": 250,
            "versions": {"torch": "2"}, "rounded_to_nearest": ["a.b"],
        },
        "export": {"bytes": 6 * 10**9, "files": 7, "tensors": 579, "seconds": 6},
        "audit": {"passed": True, "findings": [], "quantized_modules": 96, "untouched_tensors": 195, "error": 0.11},
        "verification": {
            "passed": True, "engine": "vllm", "engine_version": "0.26.0", "gpu": "H100", "gpu_count": 1,
            "verified": "W4A16", "startup_seconds": 80,
            "differences": [{"name": "--dtype", "published": None, "tested": "--dtype float16", "reason": "Ampere."}],
            "perplexity_ratio": 1.042, "samples": 16, "tokens": 8176,
            "limits": [{"name": "perplexity_ratio", "value": 1.042, "limit": 1.1, "passed": True}],
            "probes": [{"name": "image", "status": "skipped", "detail": "No vision tower."}],
        } | verification,
        "benchmark": {
            "engine": "vllm", "engine_version": "0.26.0", "tool": "vllm bench serve", "gpu": "H100",
            "best_for_latency": two, "best_for_throughput": {},
            "rows": [
                point(1, 111, speedup=1.5), point(384, 2606, saturated=True), point(1, 130, layout=two),
                point(1, 39, workload="code"), point(1, 74, subject="original"),
            ],
        },
        "evaluation": {"harness": "evalplus 0.3.1", "rows": [score("quantized", ["a", "b"]), score("original", ["b"])]},
    }  # fmt: skip
