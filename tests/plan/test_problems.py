import pytest

from app.core.hardware import Gpu, WorkerFacts
from tests.support.shapes import shaped_model
from tests.support.steps import plan_of

GIB = 2**30
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
VERSIONS = {"gptqmodel": "7.6.0", "llmcompressor": "0.15.0", "vllm": "0.32.0"}


def codes(problems):
    return [problem.code for problem in problems]


def worker(pool, cards=(), **facts):
    gpus = [
        Gpu(index=index, uuid=str(index), name="card", memory_bytes=int(size * GIB), compute_capability="9.0")
        for index, size in enumerate(cards)
    ]
    usual = {"ram_bytes": 64 * GIB, "disk_bytes": 64 * GIB, "versions": VERSIONS}
    return WorkerFacts(pool=pool, gpus=gpus, **usual | facts)


@pytest.mark.parametrize(
    ("model", "spec", "code", "says"),
    [
        ({"hidden": 576}, {"method": {"group_size": 128}}, "group_size_mismatch", "group_size to 64"),
        ({"inner": 520}, {"method": "nvfp4"}, "group_size_mismatch", "Add down_proj to modules.ignore"),
        ({"config": {"quantization_config": {"quant_method": "awq"}}}, {}, "already_quantized", "awq"),
        ({"extra": {"model.layers.0.mlp.up_proj.weight": ("F8_E4M3", [512, 256])}}, {}, "already_quantized", "F8_E4M3"),
        ({}, {"save_format": "full_wrapper"}, "full_wrapper_unsupported", "`llama`"),
        ({}, {"modules": {"ignore": ["visual"]}}, "ignore_matches_nothing", "`visual`"),
        ({}, {"modules": {"ignore": ["re:(?=x)"]}}, "invalid_pattern", "RE2"),
        ({}, {"modules": {"ignore": ["k_proj"]}}, "partly_quantized_fused_layer", "qkv_proj"),
        ({}, {"modules": {"ignore": ["layers.1.mlp.up_proj"]}}, "partly_quantized_fused_layer", "gate_up_proj"),
        ({"experts": 4}, {"modules": {"ignore": ["experts.2"]}}, "partly_quantized_fused_layer", "mlp.experts"),
        ({}, {"modules": {"ignore": ["layers"]}}, "nothing_to_quantize", "modules.ignore"),
        ({}, {"calibration": {"samples": 10, "max_length": 32}}, "too_little_calibration", "at least 16 samples"),
        ({}, {"calibration": {"max_length": 8192}}, "context_exceeded", "4096"),
        ({}, {"serve": {"max_model_len": 8192}}, "context_exceeded", "4096"),
        ({}, {"serve": {"tensor_parallel_size": 3}}, "invalid_tensor_parallel_size", "4 attention heads"),
        ({"inner": 384}, {"serve": {"tensor_parallel_size": 2}}, "invalid_tensor_parallel_size", "192 of down_proj"),
        ({}, {"serve": {"gpu_memory_gib": 1}}, "does_not_fit", "larger GPUs"),
        ({}, {"method": "nvfp4", "backend": "gptqmodel"}, "backend_mismatch", "NVFP4"),
        ({}, {"method": "nvfp4", "gpus": 2}, "gpus_unused", "one GPU"),
        ({"config": {"num_hidden_layers": 3}}, {}, "missing_weights", "layer 2"),
        ({"without": "1.self_attn.k_proj"}, {}, "missing_weights", "layers.1.self_attn.k_proj"),
        ({"without": "1.self_attn"}, {}, "missing_weights", "the attention of layer 1"),
        ({"without": "0.mlp"}, {}, "missing_weights", "the MLP of layer 0"),
        ({"experts": 4, "without": "0.mlp.experts.2.up"}, {}, "missing_weights", "experts.2.up_proj"),
        ({"experts": 4, "without": "0.mlp.experts.2"}, {}, "missing_weights", "1 of the 4 experts of layer 0"),
        ({"experts": 4, "fused": True, "without": "1.mlp.experts"}, {}, "missing_weights", "4 of the 4 experts"),
        ({"model_type": "cohere2_moe"}, {"serve": {"vllm_version": "0.20"}}, "vllm_too_old", "0.21"),
        ({"model_type": "bert", "config": {"architectures": ["BertModel"]}}, {}, "unsupported_architecture", "bert"),
        ({"config": {"architectures": ["LlamaModel"]}}, {}, "unsupported_architecture", "LlamaModel"),
        ({"config": {"num_hidden_layers": 1}}, {}, "invalid_config", "they have 2"),
        ({"config": {"hidden_size": 512}}, {}, "invalid_config", "hidden_size is 512"),
        ({"config": {"num_key_value_heads": 4}}, {}, "invalid_config", "k_proj has 128 rows"),
        ({"config": {"intermediate_size": 1024}}, {}, "invalid_config", "down_proj has 512 columns"),
        ({"config": {"vocab_size": 129}}, {}, "invalid_config", "lm_head has 128 rows"),
        ({"model_type": "gemma2"}, {"serve": {"dtype": "float16"}}, "dtype_overflows", "bfloat16"),
        ({"config": {"rope_scaling": YARN}}, {"serve": {"max_model_len": 16_384}}, "context_exceeded", "4096"),
        ({}, {"serve": {"gpu_memory_gib": 2, "gpu_memory_utilization": 0.5}}, "does_not_fit", "share"),
        ({}, {"serve": {"gpu_memory_gib": 16, "kv_cache_memory_bytes": 15 * GIB}}, "does_not_fit", "kv_cache"),
        ({"extra": {"model.layers.0.moe.w": [8, 256, 512]}}, {}, "unrecognised_weights", "moe.w"),
        (
            {"model_type": "qwen3_5_text"},
            {"save_format": "native", "serve": {"vllm_version": "0.26"}},
            "vllm_too_old",
            "full_wrapper",
        ),
    ],
)
def test_problem_names_its_cause_and_fix(tmp_path, model, spec, code, says):
    [problem] = plan_of({"model": shaped_model(tmp_path, **model), **spec}).problems
    assert problem.code == code
    assert says in f"{problem.message} {problem.hint}"


@pytest.mark.parametrize(
    ("model", "serve"),
    [
        ({"config": {"rope_scaling": YARN}}, {"max_model_len": 16_384, "vllm_version": "0.26"}),
        ({}, {"gpu_memory_gib": 1.6, "gpu_memory_utilization": 0.97}),
        ({}, {"tensor_parallel_size": 2, "kv_cache_memory_bytes": 2 * 2 * 64 * 2 * 4096}),
    ],
)
def test_what_only_just_serves_is_accepted(tmp_path, model, serve):
    assert plan_of({"model": shaped_model(tmp_path, **model), "serve": serve}).problems == []


def test_experts_split_into_narrower_tiles_than_dense_layers(tmp_path):
    before_padding = {"method": {"group_size": 64}, "serve": {"vllm_version": "0.23"}}
    sizes = [
        plan_of({"model": shaped_model(tmp_path / str(n), inner=384, experts=n), **before_padding}) for n in (0, 2)
    ]
    assert [plan.tensor_parallel_sizes for plan in sizes] == [[1], [1, 2]]


def test_chats_and_template_options_need_a_template_that_reads_them(tmp_path):
    modes = [{"name": "quick", "chat_template_kwargs": {"enable_thinking": False}}]
    spec = {"model": shaped_model(tmp_path), "evaluate": {"modes": modes}}
    for template, problems, warnings in (
        (None, ["no_chat_template"], ["template_option_unread"]),
        ("{{ messages }}", [], ["template_option_unread"]),
        ("{{ messages if enable_thinking }}", [], []),
    ):
        if template:
            (tmp_path / "chat_template.jinja").write_text(template)
        plan = plan_of(spec, calibration_has_chats=True)
        assert (codes(plan.problems), codes(plan.warnings)) == (problems, warnings)


def test_every_problem_comes_at_once(tmp_path):
    spec = {
        "model": shaped_model(tmp_path, hidden=576),
        "method": {"group_size": 128},
        "modules": {"ignore": ["nothing"]},
        "save_format": "full_wrapper",
    }
    (tmp_path / "tokenizer.json").unlink()
    expected = {"missing_tokenizer", "ignore_matches_nothing", "group_size_mismatch", "full_wrapper_unsupported"}
    assert set(codes(plan_of(spec).problems)) == expected


def test_an_unset_group_size_fits_the_model_and_says_so(tmp_path):
    plan = plan_of({"model": shaped_model(tmp_path, hidden=576)})
    assert (plan.method.group_size, plan.problems, codes(plan.warnings)) == (64, [], ["group_size_lowered"])


def test_an_unknown_family_gets_generic_rules_and_a_warning(tmp_path):
    plan = plan_of({"model": shaped_model(tmp_path, "novel", experts=2)})
    assert (plan.modules.quantized, plan.problems, codes(plan.warnings)) == (20, [], ["unknown_family"])


@pytest.mark.parametrize(("tokens", "problems", "warnings"), [(900, 1, 0), (50_000, 0, 1), (10**6, 0, 0)])
def test_the_data_set_must_be_long_enough(tmp_path, tokens, problems, warnings):
    plan = plan_of({"model": shaped_model(tmp_path)}, calibration_tokens=tokens)
    assert (codes(plan.problems), codes(plan.warnings)) == (
        ["too_little_calibration"] * problems,
        ["short_dataset"] * warnings,
    )


@pytest.mark.parametrize(
    ("spec", "small", "lacks"),
    [
        ({}, worker("quantize", cards=[0.5]), "GPU memory"),
        ({}, worker("quantize", ram_bytes=GIB), "RAM"),
        ({}, worker("quantize", disk_bytes=1000), "free disk"),
        ({"gpus": 2, "backend": "gptqmodel"}, worker("quantize", cards=[80]), "2 GPUs"),
        ({}, worker("verify", cards=[1]), "GPU memory"),
        ({"evaluate": {}}, worker("verify"), "sandbox"),
        ({"evaluate": {}}, worker("verify", sandbox=True, versions={}), "vLLM"),
        ({"serve": {"vllm_version": "0.30"}}, worker("verify", versions={"vllm": "0.9.0"}), "vLLM 0.10 or later"),
        ({"backend": "gptqmodel"}, worker("quantize", versions={"llmcompressor": "0.15.0"}), "gptqmodel"),
        ({}, worker("quantize", versions={}), "llmcompressor"),
        ({"publish": {"repo": "team/model"}}, worker("verify"), "QUANTKILN_PUBLISH_TOKEN"),
    ],
)
def test_needs_are_held_against_the_workers(tmp_path, spec, small, lacks):
    spec = {"model": shaped_model(tmp_path), **spec}
    [problem] = plan_of(spec, workers=[small]).problems
    assert (problem.code, lacks in problem.message) == ("no_worker_fits", True)
    large = worker(small.pool, cards=[80, 80], sandbox=True, can_publish=True)
    assert plan_of(spec, workers=[small, large]).problems == []


def test_a_server_with_older_transformers_is_a_warning(tmp_path):
    spec = {"model": shaped_model(tmp_path, config={"transformers_version": "5.20.1"})}
    for version, expected in (("5.17.0", ["transformers_older"]), ("5.20.0", [])):
        plan = plan_of(spec, workers=[worker("verify", versions={"vllm:transformers": version})])
        assert codes(plan.warnings) == expected


@pytest.mark.parametrize(
    ("model_type", "spec", "pool_version", "expected"),
    [
        ("qwen3_5_text", {}, "0.26.0", "full_wrapper"),
        ("qwen3_5_text", {}, "0.32.0+cpu", "native"),
        ("qwen3_5_text", {}, None, "native"),
        ("qwen3_5_text", {"serve": {"vllm_version": "0.26"}}, "0.35.0", "full_wrapper"),
        ("qwen3_5_text", {"serve": {"vllm_version": "0.35"}, "verify": None, "benchmark": None}, "0.26.0", "native"),
        ("qwen3_5", {}, "0.26.0", "native"),
        ("qwen3_5", {"modules": {"text_only": True}}, "0.26.0", "full_wrapper"),
        ("llama", {}, "0.26.0", "native"),
    ],
)
def test_auto_is_native_unless_only_the_wrapper_loads(tmp_path, model_type, spec, pool_version, expected):
    workers = [worker("verify", versions={"vllm": pool_version} if pool_version else {})]
    plan = plan_of({"model": shaped_model(tmp_path, model_type), **spec}, workers=workers)
    assert (plan.save_format, plan.problems) == (expected, [])


@pytest.mark.parametrize(
    ("wrapper", "save_format", "code"),
    [
        ({"model_type": "qwen3_5"}, "native", "wrapper_unused"),
        ({"model_type": "qwen3_5", "hidden": 512}, "full_wrapper", "wrapper_mismatch"),
        ({"model_type": "llama"}, "full_wrapper", "wrapper_mismatch"),
    ],
)
def test_a_wrapper_is_used_or_refused(tmp_path, wrapper, save_format, code):
    source, lender = shaped_model(tmp_path / "source", "qwen3_5_text"), shaped_model(tmp_path / "wrapper", **wrapper)
    assert codes(plan_of({"model": source, "wrapper_from": lender, "save_format": save_format}).problems) == [code]
