"""The real verify step against a stand-in vLLM."""

import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from app.core.hardware import Gpu
from app.core.proof.behaviour import Behaviour, Reply
from tests.support.shapes import shaped_model
from tests.support.steps import Build
from tests.verify.predictions import scores_of, toy_text
from workers.steps.catalog import VERIFY
from workers.steps.verify.evidence import Baseline

pytestmark = pytest.mark.slow
STANDIN = str(Path(__file__).with_name("standin_vllm.py"))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def verify(tmp_path):
    def verify(fault, model_type="llama", cards=1, **spec):
        model = shaped_model(tmp_path / "model", model_type)
        build = Build.of({"model": model, "method": "nvfp4", "benchmark": None} | spec, tmp_path / "work")
        tokens, logits = toy_text()
        reply = Reply(prompt_tokens=[1, 2, 3], tokens=list(range(24)), text="words")
        build.workspace.evidence.mkdir()
        np.save(build.workspace.held_out_tokens, tokens)
        behaviour = Behaviour(continuations=[reply] * 4, replies={"chat": reply})
        Baseline(tokens, scores_of(logits, tokens), behaviour).save(build.workspace)
        gpus = [
            Gpu(index=n, uuid=str(n), name="H100", memory_bytes=2**36, compute_capability="9.0") for n in range(cards)
        ]

        result = build.try_step(VERIFY, vllm=[sys.executable, STANDIN, fault], gpus=gpus)

        started = [int(pid) for file in tmp_path.rglob("pids") for pid in file.read_text().split()]
        assert not any(map(is_running, started))
        return result

    return verify


def test_nvfp4_through_marlin_is_weights_only_and_a_short_context_shortens_the_text(verify):
    result = verify("none", serve={"max_model_len": 64})
    report = result.reports["verification"]
    assert (result.error, report["passed"], report["perplexity_ratio"], report["tokens"]) == (None, True, 1, 8 * 62)
    assert (report["gpu"], report["engine_version"]) == ("H100", "0.26.0")
    assert (report["kernel"], report["verified"]) == ("MarlinNvFp4LinearKernel", "weights only")
    assert '{"enable_weights_track": true}' in report["arguments"]


@pytest.mark.parametrize(
    ("fault", "spec", "code", "says"),
    [
        ("out_of_memory", {}, "vllm_out_of_memory", "Tried to allocate 2.00 GiB"),
        ("untracked:mlp.experts.w2_bias:norm.weight", {}, "vllm_weights_missing", "norm.weight"),
        ("dies_on_request", {}, "vllm_crashed", "cpu_gemm_wna16"),
        ("hangs_at_start", {"verify": {"startup_timeout_seconds": 2}}, "vllm_start_timeout", "within 2 s"),
        ("hangs_on_request", {"verify": {"stall_timeout_seconds": 3}}, "vllm_hung", "nccl==2.28"),
        ("hangs_under_load", {"verify": {"stall_timeout_seconds": 3}, "benchmark": {}}, "vllm_hung", "for 3 s"),
        ("drops_requests", {"benchmark": {}}, "benchmark_failed", "only 1 of 2 requests completed (Internal Server"),
        (
            "lacks_parser",
            {"serve": {"reasoning_parser": "cohere_command4"}},
            "vllm_parser_unavailable",
            "cohere_melody",
        ),
    ],
)
def test_a_failing_server_gets_a_named_error_and_leaves_no_process(verify, fault, spec, code, says):
    error = verify(fault, **spec).error
    assert error.code == code
    assert says in error.message


@pytest.mark.parametrize(
    ("fault", "probe", "advises"), [("overflows", "finite", "bfloat16"), ("loops", "repetition", "eager")]
)
def test_a_missed_probe_fails_the_job_before_the_benchmark(verify, fault, probe, advises):
    result = verify(fault, benchmark={})
    report = result.reports["verification"]
    assert (result.error.code, report["passed"], list(result.reports)) == ("probe_failed", False, ["verification"])
    assert [entry["name"] for entry in report["probes"] if entry["status"] == "failed"] == [probe]
    assert advises in result.error.hint


def test_a_parser_that_was_only_the_familys_is_left_untested_and_says_so(verify):
    report = verify("lacks_parser", "cohere2_moe").reports["verification"]
    assert report["passed"]
    assert (report["probes"][-1]["name"], report["probes"][-1]["status"]) == ("reasoning", "skipped")
    assert "cohere_melody" in report["probes"][-1]["detail"]


def test_optional_expert_biases_are_not_missing_weights(verify):
    report = verify("untracked:mlp.experts.w2_bias:mlp.experts.w13_bias").reports["verification"]
    assert report["passed"]
    assert "optional or aliases" in report["notes"][-1]


def test_a_benchmark_alone_compares_the_original_and_the_layouts_that_fit(verify):
    parallel, replicas, too_many = (
        {"tensor_parallel_size": cards, "data_parallel_size": copies} for cards, copies in ((2, 1), (1, 2), (2, 2))
    )
    benchmark = {"concurrency": [384, 1, 8], "compare_original": True, "layouts": [parallel, replicas, too_many]}
    result = verify("none", cards=2, verify=None, benchmark=benchmark | {"workloads": ["code"]})
    report = result.reports["benchmark"]
    assert (result.error, list(result.reports)) == (None, ["benchmark"])
    columns = ("workload", "concurrency", "output_tokens", "tokens_per_second", "saturated", "speedup")
    assert [tuple(row[column] for column in columns) for row in report["rows"][:4]] == [
        (None, 1, 64, 100, False, 2),
        (None, 8, 64, 800, False, 2),
        (None, 384, 64, 800, True, 2),
        ("code", 1, 256, 100, False, 2),
    ]
    assert report["rows"][0]["itl_ms"] == {"p50": 10, "p95": 10, "p99": 10}
    assert (report["rows"][-2]["tokens_per_second"], report["rows"][-2]["tokens_per_second_per_gpu"]) == (1600, 800)
    assert (report["best_for_latency"], report["best_for_throughput"]) == (parallel, replicas)
    assert report["not_measured"] == ["2 replicas of tensor parallel 2 needs 4 GPUs, and the worker has 2."]


def test_an_original_that_does_not_fit_costs_only_the_comparison(verify):
    result = verify("original_too_big", benchmark={"concurrency": [1], "compare_original": True})
    report = result.reports["benchmark"]
    assert (result.error, [row["speedup"] for row in report["rows"]]) == (None, [None])
    assert "CUDA out of memory" in report["not_measured"][0]
