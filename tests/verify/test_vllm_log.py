"""The lines are as vLLM 0.26 and 0.32 format them."""

import pytest

from app.core.proof.kernels import arithmetic_verified
from app.core.proof.vllm_log import explain_death, read_facts
from app.core.spec import Gptq, Nvfp4

ENGINE = "(EngineCore pid=41) "
ECHO = (
    "(APIServer pid=40) RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
)
CANCELLED = "(APIServer pid=40) asyncio.exceptions.CancelledError"


def info(text):
    return f"{ENGINE}INFO 01-01 10:00:00 [core.py:117] {text}"


def error(text):
    return f"\x1b[0;36m{ENGINE.strip()}\x1b[0;0m ERROR 01-01 10:00:00 [core.py:1231] {text}"


@pytest.mark.parametrize(
    ("line", "code", "advises"),
    [
        (
            "TypeError: Invalid type of HuggingFace config. Expected type: <class 'vllm.transformers_utils.configs."
            "qwen3_5.Qwen3_5Config'>, but found type: <class 'transformers.Qwen3_5TextConfig'>",
            "vllm_needs_full_wrapper",
            "full_wrapper",
        ),
        (
            "ValueError: Following weights were not initialized from checkpoint: {'visual.merger.norm.weight'}",
            "vllm_weights_missing",
            "text_only",
        ),
        ("KeyError: 'layers.0.mlp.experts.w2_qweight.scales'", "vllm_weights_unexpected", "modules.ignore"),
        (
            "ValueError: Free memory on device cuda:0 (9.1/79.2 GiB) on startup is less than desired GPU memory "
            "utilization (0.92, 72.9 GiB).",
            "vllm_out_of_memory",
            "serve.gpu_memory_utilization",
        ),
        (
            "ValueError: (4.0 GiB KV cache is needed, which is larger than the available KV cache memory (1.0 GiB).",
            "vllm_out_of_memory",
            "serve.max_model_len",
        ),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.", "vllm_out_of_memory", "GPUs"),
        ("KeyError: 'invalid tool call parser: x (chose from { hermes })'", "vllm_parser_unavailable", "null"),
        ("vllm: error: unrecognized arguments: --language-model-only", "vllm_too_old", "Upgrade"),
        ("AssertionError: shapes differ", "vllm_crashed", "log"),
    ],
)
def test_a_death_is_named_by_its_root_cause(line, code, advises):
    survived = f"{ENGINE}WARNING 01-01 10:00:00 [autotune.py:9] OutOfMemoryError while tuning; skipping"
    problem = explain_death(
        [survived, error("Traceback (most recent call last):"), error(line), ECHO, CANCELLED], 1
    ).problem
    assert problem.code == code
    assert problem.message.endswith(f": {line}")
    assert advises in problem.hint


def test_a_silent_kill_is_taken_for_lack_of_memory():
    problem = explain_death([info("Loading weights")], -9).problem
    assert (problem.code, problem.message[-15:]) == ("vllm_out_of_memory", "Loading weights")


def test_facts_are_read_from_a_boot():
    facts = read_facts(
        [
            info("Initializing a V1 LLM engine (v0.26.0) with config: model='m', dtype=torch.float16, max_seq_len=9"),
            *[info("Using MacheteLinearKernel for AutoGPTQLinearMethod")] * 2,
            info("Using 'MARLIN' WNA16 MoE backend."),
            info("Using FLASH_ATTN attention backend"),
            info("GPU KV cache size: 1,234,560 tokens"),
        ]
    )
    assert [kernel.name for kernel in facts.kernels] == ["MacheteLinearKernel", "MARLIN experts"]
    assert (facts.dtype, facts.kv_cache_tokens) == ("float16", 1_234_560)
    assert arithmetic_verified([Gptq(bits=8).treatment().scheme], facts.kernels) == "W8A16"


@pytest.mark.parametrize(
    ("linear", "experts", "verified"),
    [
        ("MarlinNvFp4LinearKernel", "MARLIN", "weights only"),
        ("CutlassNvFp4LinearKernel", "MARLIN", "weights only"),
        ("FlashInferCuteDslNvFp4W4A16LinearKernel", None, "weights only"),
        ("SomeFutureKernel", None, "weights only"),
        (None, None, "weights only"),
        ("EmulationNvFp4LinearKernel", "EMULATION", "W4A4, emulated"),
        ("FlashInferCutlassNvFp4LinearKernel", "FLASHINFER_TRTLLM", "W4A4"),
    ],
)
def test_fp4_activations_count_only_when_every_kernel_has_them(linear, experts, verified):
    lines = [info(f"Using {linear} for NVFP4 GEMM")] * bool(linear)
    lines += [info(f"Using '{experts}' NvFp4 MoE backend out of potential backends: ['MARLIN'].")] * bool(experts)
    assert arithmetic_verified([Nvfp4(type="nvfp4").treatment().scheme], read_facts(lines).kernels) == verified
