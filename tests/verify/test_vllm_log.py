"""The lines are as vLLM 0.26, 0.32 and 0.35 format them."""

import pytest

from app.core.assignment import Assignment
from app.core.proof.kernels import arithmetic_verified
from app.core.proof.vllm_log import explain_death, read_facts

ENGINE = "(EngineCore pid=41) "
ECHO = (
    "(APIServer pid=40) RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
)
CANCELLED = "(APIServer pid=40) asyncio.exceptions.CancelledError"


def info(text):
    return f"{ENGINE}INFO 01-01 10:00:00 [core.py:117] {text}"


def assigning(*methods, experts=0):
    """The method at the index `experts` has the experts too."""
    layers = [["mlp.down_proj", *["mlp.experts"] * (index == experts)] for index in range(len(methods))]
    return Assignment(groups=[{"method": one, "layers": own} for one, own in zip(methods, layers, strict=True)])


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
        (
            "torch.AcceleratorError: CUDA error: the provided PTX was compiled with an unsupported toolchain.",
            "vllm_driver_too_old",
            "13.2",
        ),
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
    assert arithmetic_verified(assigning({"bits": 8}), facts.kernels) == "W8A16"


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
    assert arithmetic_verified(assigning("nvfp4"), read_facts(lines).kernels) == verified


FP8_LINEAR = "linear    |    61 | CutlassFP8ScaledMMLinearKernel"
FP4_LINEAR = "linear | 4 | CutlassNvFp4LinearKernel"
BOTH_NVFP4 = ["nvfp4", {"type": "nvfp4", "activations": False}]
HUMMING = "linear | 60 | HummingNvFp4LinearKernel"


@pytest.mark.parametrize(
    ("methods", "rows", "verified"),
    [
        (["gptq"], ["linear    |    90 | HummingLinearKernel     ", "linear | 30 | MacheteLinearKernel"], "W4A16"),
        (["fp8"], [FP8_LINEAR, "moe | 2 | TritonExperts [w=float8_e4m3fn, a=float8_e4m3fn]"], "W8A8"),
        (["fp8"], ["linear | 8 | MarlinFP8ScaledMMLinearKernel"], "weights only"),
        (["int8"], ["linear | 4 | TritonInt8ScaledMMLinearKernel", "moe | 2 | TritonExperts [w=int8, a=int8]"], "W8A8"),
        (["nvfp4"], [HUMMING], "weights only"),
        (["nvfp4"], [FP4_LINEAR, "moe | 2 | CutlassExpertsFp4 [w=nvfp4, a=nvfp4]"], "W4A4"),
        (["nvfp4"], [FP4_LINEAR, "moe | 2 | TritonExperts [w=nvfp4, a=none]"], "weights only"),
        (BOTH_NVFP4, [FP4_LINEAR, "linear | 1 | MarlinNvFp4LinearKernel"], "NVFP4 W4A4 + NVFP4 W4A16"),
        (BOTH_NVFP4, [FP4_LINEAR, "linear | 2 | MarlinNvFp4LinearKernel"], "NVFP4 weights only + NVFP4 W4A16"),
        (["mxfp4"], ["linear | 4 | FlashInferMxFp4LinearKernel", "moe | 2 | MarlinExperts"], "weights only"),
        (["nvfp4", "fp8"], [FP8_LINEAR, HUMMING, "moe | 2 | HummingIndexedExperts"], "NVFP4 weights only + FP8 W8A8"),
        (["fp8", "nvfp4"], [FP8_LINEAR, HUMMING, "moe | 2 | FutureExperts"], "FP8 weights only + NVFP4 weights only"),
    ],
)  # fmt: skip
def test_kernels_are_read_from_the_table_of_backends(methods, rows, verified):
    table = [
        "Backends selected for TransformersForCausalLM (/checkpoint):",
        "  layer     | count | backend                        | modules",
        "  attention |    30 | FLASH_ATTN [kv_cache=fp8]      | model.layers.[0-29].self_attn.attn",
        "  linear    |     1 | unquantized [w=bfloat16]       | lm_head",
        *(f"  {row} | model.layers.[0-29].mlp.{{down_proj,gate_up_proj}}" for row in rows),
    ]
    kernels = read_facts(list(map(info, table))).kernels
    assert [kernel.name for kernel in kernels] == [row.split("|")[2].split()[0] for row in rows]
    assert arithmetic_verified(assigning(*methods), kernels) == verified
