"""What the plan says about schemes, rules, GPUs and versions of vLLM."""

import json
from pathlib import Path

import pytest

from app.core.errors import InvalidSpecError
from app.core.hardware import Gpu, Stage, WorkerFacts
from app.core.plan.types import AcceptedPlan
from app.core.schemes import METHODS
from app.core.serving import build_serve_command
from app.core.spec import parse_spec
from app.services.reuse import build_key
from tests.support.schemes import RECIPES
from tests.support.shapes import shaped_model
from tests.support.steps import plan_of
from workers.steps.catalog import steps_of

MOE = {"model_type": "qwen3_moe", "experts": 4}
UNKNOWN = {"model_type": "novel", "config": {"tie_word_embeddings": True}}
LATENT = {
    "model_type": "novel",
    "extra": {f"model.layers.0.self_attn.{name}.weight": [128, 256] for name in ("q_a_proj", "kv_a_proj_with_mqa")},
}
ASYMMETRIC = {"type": "gptq", "symmetric": False}
BLOCK = {"type": "fp8", "granularity": "block"}


def rule(match, method="fp8"):
    return {"match": match, "method": method}


@pytest.fixture
def plan(tmp_path_factory):
    def plan(model=None, workers=(), **spec):
        folder = shaped_model(tmp_path_factory.mktemp("model"), **(model or {}))
        return plan_of({"model": folder, **spec}, workers=workers)

    return plan


def test_the_first_matching_rule_wins_and_ignore_wins_over_all(plan):
    rules = [rule("layers.0.self_attn", "int8"), rule(["self_attn", "lm_head"])]
    made = plan(method="nvfp4", rules=rules, modules={"preset": "mlp_only", "ignore": ["layers.1.*.o_proj"]})
    assert made.problems == []
    layers = {
        group.method.type: [name.removeprefix("model.layers.") for name in group.layers]
        for group in made.assignment.groups
    }
    assert layers == {
        "nvfp4": ["0.mlp.down_proj", "0.mlp.gate_up_proj", "1.mlp.down_proj", "1.mlp.gate_up_proj"],
        "int8": ["0.self_attn.qkv_proj", "0.self_attn.o_proj"],
        "fp8": ["1.self_attn.qkv_proj", "lm_head"],
    }
    assert (made.output.format, made.modules.quantized) == ("mixed-precision", 14)


def test_rules_with_one_method_may_share_a_fused_layer(plan):
    made = plan(rules=[rule("q_proj"), rule(["k_proj", "v_proj"])])
    assert (made.problems, len(made.assignment.groups), made.method.format) == ([], 2, "compressed-tensors")


@pytest.mark.parametrize(
    ("model", "spec", "code", "field", "says"),
    [
        ({}, {"rules": [rule("q_proj")]}, "rule_splits_fused_layer", "rules.0.match", "q_proj gets FP8"),
        (MOE, {"rules": [rule("down_proj")]}, "rule_splits_fused_layer", "rules.0.match", "all the experts"),
        (
            {},
            {"rules": [rule("mlp"), rule("v_proj", "int8")], "modules": {"preset": "mlp_only"}},
            "rule_splits_fused_layer",
            "rules.1.match",
            "no method",
        ),
        ({}, {"rules": [rule(["mlp", "attention"])]}, "rule_matches_nothing", "rules.0.match", "`attention`"),
        ({}, {"rules": [rule("embed_tokens")]}, "rule_matches_nothing", "rules.0.match", "never quantized"),
        ({}, {"rules": [rule("mlp"), rule("up_proj", "awq")]}, "rule_matches_nothing", "rules.1.match", "earlier"),
        ({}, {"rules": [rule("re:(")]}, "invalid_pattern", "rules.0.match", "RE2"),
        ({}, {"rules": [rule("mlp", "nvfp4")], "backend": "llmcompressor"}, "backend_mismatch", "rules", "auto"),
        ({}, {"kv_cache": "fp8", "method": {"format": "gptq"}}, "format_mismatch", "method.format", "Remove"),
        ({}, {"method": ASYMMETRIC | {"bits": 8}}, "scheme_unsupported", "method.symmetric", "only at 4 bits"),
        ({"model_type": "mixtral"}, {"method": "awq"}, "backend_mismatch", "method", "cannot calibrate the Mixtral"),
        ({"inner": 576}, {"method": BLOCK, "modules": {"ignore": ["gate_proj", "up_proj"]}}, "group_size_mismatch",
         "method.granularity", "to channel"),
        ({}, {"rules": [rule("lm_head", BLOCK)]}, "scheme_unsupported", "rules.0.method", "cannot load lm_head"),
        ({"model_type": "cohere2_moe"}, {"rules": [rule("lm_head")]}, "scheme_unsupported", "rules", "its embeddings"),
        ({"model_type": "gemma2"}, {"method": "fp8", "kv_cache": "fp8"}, "backend_mismatch", "kv_cache", "Remove it"),
        (UNKNOWN, {"method": "fp8", "rules": [rule("lm_head")]}, "scheme_unsupported", "rules", "no known family"),
        (LATENT, {"method": "fp8", "rules": [rule("q_a_proj", BLOCK)]}, "rule_splits_fused_layer", "rules.0.match",
         "fused_qkv_a_proj"),
        ({}, {"method": BLOCK, "serve": {"gpu": "A100", "vllm_version": "0.12"}}, "vllm_too_old", "serve.vllm_version",
         "0.16"),
        ({}, {"serve": {"gpu": "T4", "dtype": "bfloat16"}}, "scheme_unsupported", "serve.dtype", "Use float16"),
        ({}, {"method": "int8", "serve": {"gpu": "B200"}}, "scheme_unsupported", "method", "older than Blackwell"),
        ({}, {"method": "mxfp4", "serve": {"gpu": "T4"}}, "scheme_unsupported", "method", "Ampere or later"),
        ({}, {"method": "mxfp4", "serve": {"dtype": "float16"}}, "scheme_unsupported", "serve.dtype", "bfloat16"),
        ({}, {"method": "fp8", "serve": {"gpu": "V100"}}, "scheme_unsupported", "method", "Turing or later"),
        ({}, {"kv_cache": "fp8", "serve": {"gpu": 7.5}}, "scheme_unsupported", "kv_cache", "remove kv_cache"),
        ({}, {"method": "nvfp4", "serve": {"vllm_version": "0.13"}}, "vllm_too_old", "serve.vllm_version", "0.14"),
        (MOE, {"method": "awq", "serve": {"vllm_version": "0.22"}}, "vllm_too_old", "serve.vllm_version", "0.23"),
    ],
)  # fmt: skip
def test_a_problem_names_its_field_and_its_fix(plan, model, spec, code, field, says):
    [problem] = plan(model, **spec).problems
    assert (problem.code, problem.field) == (code, field)
    assert says in f"{problem.message} {problem.hint}"


@pytest.mark.parametrize(
    ("spec", "field"), [({"method": "fp4"}, "method"), ({"rules": [rule("mlp", {"type": "bnb"})]}, "rules.0.method")]
)
def test_an_unknown_method_lists_the_known_ones(spec, field):
    with pytest.raises(InvalidSpecError) as refusal:
        parse_spec({"model": "a/b", **spec})
    [problem] = refusal.value.problems
    assert problem.field == field
    assert all(kind in problem.hint for kind in ("gptq", "awq", "fp8", "int8", "nvfp4", *METHODS))


@pytest.mark.parametrize(
    ("model", "spec", "lowest"),
    [
        ({}, {"method": "fp8"}, "0.10"),
        ({}, {"method": BLOCK}, "0.11"),
        ({}, {"method": "nvfp4"}, "0.14"),
        ({}, {"method": ASYMMETRIC}, "0.10"),
        (MOE, {"method": ASYMMETRIC}, "0.23"),
        (MOE, {"rules": [rule("self_attn")]}, "0.13"),
        ({}, {"rules": [rule("lm_head")]}, "0.20"),
        ({"model_type": "qwen2_moe", "experts": 4}, {"kv_cache": "fp8"}, "0.23"),
        ({"model_type": "gemma4_text"}, {"method": "fp8"}, None),
    ],
)
def test_the_lowest_vllm_is_the_highest_floor_and_is_not_guessed(plan, model, spec, lowest):
    made = plan(model, **spec)
    assert (made.problems, made.output.min_vllm) == ([], lowest)


def test_the_plan_says_where_each_scheme_runs_natively(plan):
    made = plan(**RECIPES["mixed"], serve={"gpu": "rtx 4090"})
    assert [(scheme.label, scheme.native_on, scheme.weights_only_on) for scheme in made.schemes] == [
        ("NVFP4", ["Blackwell"], ["Turing", "Ampere", "Ada", "Hopper"]),
        ("FP8", ["Ada", "Hopper", "Blackwell"], ["Turing", "Ampere"]),
        ("FP8 KV cache", ["Ampere", "Ada", "Hopper", "Blackwell"], []),
    ]
    assert [(warning.code, warning.field) for warning in made.warnings] == [("weights_only", "method")]


def test_a_verify_pool_whose_gpus_cannot_run_the_scheme_is_a_problem(plan):
    gpu = Gpu(index=0, uuid="u", name="NVIDIA B200", memory_bytes=2**37, compute_capability="10.0")
    pool = [WorkerFacts(pool=Stage.VERIFY, gpus=[gpu], ram_bytes=2**37, disk_bytes=2**40, versions={"vllm": "0.35.0"})]
    [problem] = plan(method="int8", workers=pool).problems
    assert (problem.code, "NVIDIA B200" in problem.message) == ("no_worker_fits", True)
    assert plan(method="fp8", workers=pool).problems == []


@pytest.mark.parametrize(("method", "capabilities"), [("gptq", ["7.0"]), ("fp8", ["6.1", "9.0"])])
def test_one_gpu_that_runs_the_scheme_is_enough(plan, method, capabilities):
    gpus = [Gpu(index=0, uuid=one, name=one, memory_bytes=2**35, compute_capability=one) for one in capabilities]
    pool = [WorkerFacts(pool=Stage.VERIFY, gpus=gpus, ram_bytes=2**37, disk_bytes=2**40, versions={"vllm": "0.10.2"})]
    assert plan(method=method, workers=pool).problems == []


def test_a_rule_that_resolves_to_the_specs_own_method_splits_nothing(plan):
    made = plan(rules=[rule("q_proj", {"type": "gptq", "group_size": 128})])
    assert (made.problems, len(made.assignment.groups)) == ([], 1)


@pytest.mark.parametrize(("size", "hints"), [(1, []), (2, ["Set method.group_size to 64."])])
def test_experts_of_one_group_on_each_gpu_draw_a_warning(plan, size, hints):
    made = plan(MOE | {"inner": 256}, serve={"tensor_parallel_size": size})
    assert [warning.hint for warning in made.warnings if warning.code == "experts_misread"] == hints


def test_an_fp8_kv_cache_halves_the_cache_and_is_in_the_serve_command(tmp_path):
    fields = {"model": shaped_model(tmp_path), "method": "fp8"}
    spec = parse_spec(fields | {"kv_cache": "fp8"})
    halved = AcceptedPlan.model_validate(plan_of(spec).model_dump())
    assert 2 * halved.serving.kv_cache_bytes == plan_of(fields).serving.kv_cache_bytes == 2 * 2 * 2 * 64 * 2 * 4096
    assert "--kv-cache-dtype fp8" in build_serve_command(spec, halved, ".").render()


@pytest.mark.parametrize(("gpu", "in_flight"), [(None, 4096), ("L4", 4096), ("H100", 16_384)])
def test_a_sliding_window_also_holds_the_tokens_in_flight(plan, gpu, in_flight):
    model = {"model_type": "mistral", "config": {"sliding_window": 1024, "max_position_embeddings": 32_768}}
    made = plan(model, serve={"max_model_len": 32_768, "gpu": gpu})
    assert made.serving.kv_cache_bytes == 2 * 2 * 2 * 64 * 2 * (1024 + in_flight + 64)


@pytest.mark.parametrize(
    ("rope", "target", "longest"),
    [
        ({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 4096}, None, 4096),
        ({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 4096}, "0.29", 16_384),
        ({"rope_type": "linear", "factor": 2}, None, 8192),
        ({"rope_type": "llama3", "factor": 8}, None, 4096),
    ],
)
def test_the_longest_context_is_the_one_that_vllm_derives(plan, rope, target, longest):
    def codes(length):
        made = plan({"config": {"rope_scaling": rope}}, serve={"max_model_len": length, "vllm_version": target})
        return [problem.code for problem in made.problems]

    assert (codes(longest), codes(longest + 1)) == ([], ["context_exceeded"])


@pytest.mark.parametrize(
    ("model_type", "problems", "warns"), [("cohere2_moe", ["context_exceeded"], False), ("novel", [], True)]
)
def test_a_config_without_a_context_has_that_of_its_class(tmp_path, model_type, problems, warns):
    path = Path(shaped_model(tmp_path, model_type), "config.json")
    path.write_text(
        json.dumps({key: value for key, value in json.loads(path.read_text()).items() if "max_" not in key})
    )
    made = plan_of({"model": str(tmp_path), "serve": {"max_model_len": 16_384}})
    assert [problem.code for problem in made.problems] == problems
    assert ("context_unknown" in [warning.code for warning in made.warnings]) == warns


def test_tensor_parallelism_needs_only_whole_groups_where_vllm_pads(plan):
    """384 is to 128 as Qwen2.5-72B's 29,568 is: an odd multiple."""

    def split(group_size, vllm=None):
        serve = {"tensor_parallel_size": 2, "vllm_version": vllm}
        return plan({"inner": 384}, method={"group_size": group_size}, serve=serve)

    assert (split(64).problems, split(64).output.min_vllm) == ([], "0.24")
    assert "Or set method.group_size to 64, which allows 2" in split(128).problems[0].hint
    assert "which vLLM needs before 0.24" in split(64, "0.23").problems[0].message


def test_fp8_reads_no_data_unless_it_is_verified(plan):
    unverified = {"method": "fp8", "verify": None, "calibration": {"samples": 8}}
    names = [step.name for step in steps_of(Stage.QUANTIZE, parse_spec({"model": "a/b", **unverified}))]
    assert names == ["fetch", "quantize", "export", "audit"]
    assert [warning.code for warning in plan(**unverified).warnings] == ["calibration_unused"]


def test_builds_that_differ_in_any_scheme_or_rule_are_not_reused_for_each_other(tmp_path):
    model, others = shaped_model(tmp_path), [{"rules": [rule("mlp")]}, {"rules": [rule("o_proj")]}, {"kv_cache": "fp8"}]
    specs = [parse_spec({"model": model, **fields}) for fields in (*RECIPES.values(), *others)]
    keys = {build_key(spec, AcceptedPlan.model_validate(plan_of(spec).model_dump()), None) for spec in specs}
    assert len(keys) == len(specs)
