import shlex

import pytest

from app.core.hardware import Gpu, Stage
from app.core.protocol import StepRequest
from app.core.serving import build_serve_command, gpus_for_verify
from app.core.spec import parse_spec
from tests.support.shapes import shaped_model
from tests.support.steps import Build, plan_of
from workers.steps.catalog import steps_of
from workers.steps.verify.adapt import Concessions, adapt, layout_here

LONG = {"max_position_embeddings": 131_072}


@pytest.fixture
def build(tmp_path):
    def build(model_type="llama", sizes=None, **spec):
        model = shaped_model(tmp_path / "model", model_type, LONG if model_type != "qwen3_5" else None, **sizes or {})
        return Build.of({"model": model} | spec, tmp_path / "work")

    return build


def published(build):
    return build_serve_command(build.spec, build.plan, "me/model")


def differences(build, cards, without_parsers=None, **gpu):
    facts = {"name": "card", "memory_bytes": 2**36, "compute_capability": "9.0"} | gpu
    gpus = [Gpu(index=index, uuid=str(index), **facts) for index in range(cards)]
    request = StepRequest(job_id="job", spec=build.spec, plan=build.plan, workspace=build.workspace, gpus=gpus)
    adaptation = adapt(request, layout_here(request), 1234, Concessions(without_parsers))
    command = build_serve_command(build.spec, build.plan, "me/model", adaptation)
    found = command.differences_from(published(build), adaptation.reasons)
    assert all(difference.reason for difference in found)
    always = {
        "--model-loader-extra-config",
        "--served-model-name",
        "--host",
        "--port",
        "VLLM_HOST_IP",
        "VLLM_NO_USAGE_STATS",
    }
    assert always <= {difference.name for difference in found}
    return {difference.name: difference.tested for difference in found if difference.name not in always}


def test_a_qwen3_5_gets_its_parsers_and_every_option(build):
    serve = {
        "dtype": "float16",
        "tensor_parallel_size": 2,
        "gpu_memory_utilization": 0.93,
        "enable_prefix_caching": True,
    }
    command = published(build("qwen3_5", serve=serve))
    assert command.render() == (
        "vllm serve me/model --dtype float16 --max-model-len 4096 --enable-prefix-caching --tensor-parallel-size 2 "
        "--gpu-memory-utilization 0.93 --enable-auto-tool-choice --tool-call-parser qwen3_coder "
        "--reasoning-parser qwen3"
    )
    assert command.min_vllm == "0.18"


def test_cards_without_peer_to_peer_get_the_variables_and_the_flag(build):
    serve = {"tensor_parallel_size": 2, "max_model_len": 16384, "peer_to_peer": False}
    command = published(build("cohere2_moe", {"experts": 4}, method="nvfp4", serve=serve))
    assert command.render() == (
        "NCCL_P2P_DISABLE=1 NCCL_IB_DISABLE=1 vllm serve me/model --max-model-len 16384 --tensor-parallel-size 2 "
        "--disable-custom-all-reduce --reasoning-parser cohere_command4"
    )
    assert (command.min_vllm, command.packages) == ("0.21", ["cohere_melody"])


@pytest.mark.parametrize(
    ("serve", "flag"),
    [
        ({"unified_memory": True}, "--gpu-memory-utilization 0.78"),
        ({"unified_memory": True, "gpu_memory_utilization": 0.1}, "--gpu-memory-utilization 0.1"),
        ({"kv_cache_memory_bytes": 2**30}, "--kv-cache-memory-bytes 1073741824"),
        ({"enforce_eager": True}, "--enforce-eager"),
        ({"max_num_seqs": 16}, "--max-num-seqs 16"),
        ({"enable_prefix_caching": False}, "--no-enable-prefix-caching"),
        ({"data_parallel_size": 2}, "--data-parallel-size 2"),
        ({"tool_call_parser": "llama3_json"}, "--tool-call-parser llama3_json"),
    ],
)
def test_an_option_is_published_and_tested_alike(build, serve, flag):
    job = build(serve=serve | {"max_model_len": 65_536})
    assert flag in published(job).render()
    assert differences(job, cards=2) == {}


def test_a_path_with_shell_characters_stays_one_word(build):
    job = build()
    command = build_serve_command(job.spec, job.plan, "/tmp/my models/$(x)")
    for multiline in (False, True):
        assert shlex.split(command.render(multiline).replace("\\\n", "")) == ["vllm", *command.arguments]


def test_the_report_shows_what_a_smaller_worker_changed(build):
    job = build(serve={"tensor_parallel_size": 2, "peer_to_peer": False, "max_model_len": 81_920})
    assert differences(job, cards=1, unified_memory=True) == {
        "--max-model-len": "--max-model-len 4096",
        "--gpu-memory-utilization": "--gpu-memory-utilization 0.78",
        **dict.fromkeys(
            ["--tensor-parallel-size", "--disable-custom-all-reduce", "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"]
        ),
    }


def test_the_report_shows_dropped_parsers_and_eager_mode_on_a_cpu(build):
    assert differences(build("qwen3_5"), cards=0, without_parsers="missing") == {
        "--enforce-eager": "--enforce-eager",
        **dict.fromkeys(["--enable-auto-tool-choice", "--tool-call-parser", "--reasoning-parser"]),
    }


@pytest.mark.parametrize(
    ("spec", "code"),
    [
        ({"serve": {"kv_cache_memory_bytes": 2**20}}, "kv_cache_too_small"),
        ({"serve": {"kv_cache_memory_bytes": 2**30, "vllm_version": "0.10"}}, "vllm_too_old"),
        ({"serve": {"max_model_len": 512}, "benchmark": {"workloads": ["long"]}}, "benchmark_exceeds_context"),
        ({"benchmark": {"output_tokens": [4096]}}, "benchmark_exceeds_context"),
        ({"benchmark": {"layouts": [{"tensor_parallel_size": 3}]}}, "invalid_layout"),
    ],
)
def test_contradictions_are_refused_in_the_plan(tmp_path, spec, code):
    assert [problem.code for problem in plan_of({"model": shaped_model(tmp_path)} | spec).problems] == [code]


def test_the_stage_asks_for_the_gpus_of_its_largest_layout():
    layouts = [{"tensor_parallel_size": 2, "data_parallel_size": 2}]
    assert gpus_for_verify(parse_spec({"model": "a/b"})) == 1
    assert gpus_for_verify(parse_spec({"model": "a/b", "benchmark": {"layouts": layouts}})) == 4


@pytest.mark.parametrize(
    ("spec", "steps"),
    [
        ({}, ["verify"]),
        ({"verify": None}, ["verify"]),
        ({"benchmark": {"compare_original": True}}, ["fetch", "verify"]),
        ({"evaluate": {"compare_original": True}, "publish": {"repo": "a/c"}}, ["fetch", "verify", "publish"]),
    ],
)
def test_the_verify_stage_holds_only_the_steps_that_it_needs(spec, steps):
    assert [step.name for step in steps_of(Stage.VERIFY, parse_spec({"model": "a/b"} | spec))] == steps
