"""What vLLM's log says: the kernels that it chose, and the line that explains a failure. It knows 0.26 to 0.35."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from app.core.errors import QuantkilnError
from app.core.families import FAMILIES
from app.core.proof.kernels import Kernel, kernels_in

ONLY_OPTIONAL_WEIGHTS_MISSING = "vllm_tracks_optional_weights"
EXPERT_INPUT_SCALES_MISSING = "vllm_input_scales_missing"
PARSER_UNAVAILABLE = "vllm_parser_unavailable"

# vLLM 0.32 and 0.35 give GPTQ experts biases that default to zero, and then want them from the checkpoint.
# 0.35's Transformers backend also lists a shared expert's tensors a second time, under aliases that nothing loads.
_OPTIONAL = r"[\w.]+\.w(?:13|2)_bias|[\w.]+\._shared_experts\._layer\.[\w.]+"
# Both versions want these from a checkpoint whose experts keep 16-bit activations too, and then never use them.
_EXPERT_INPUT_SCALES = r"[\w.]+\.w(?:13|2)_input_global_scale"
_DECORATION = re.compile(
    r"\x1b\[[0-9;]*m|^(?:\([\w-]+ pid=\d+\) ?)+|(?:INFO|WARNING|ERROR) [\d-]+ [\d:.]+ \[[^\]]+\] ?"
)
_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception)(?:: .*)?$|^\S.*: error: |^Value error, |^Fatal Python error")
# What vLLM's outer processes raise once an inner one has failed.
_ECHO = re.compile(r"See root cause above|EngineDeadError|EngineCore encountered|WorkerProc .*failed|validation error")
_INNER_PROCESS = re.compile(r"\((?:EngineCore|Worker)\w* pid=")
_LINE_LIMIT = 400


@dataclass(frozen=True)
class _Cause:
    pattern: str
    code: str
    summary: str
    hint: str


_CAUSES = (
    *(
        _Cause(
            rf"Invalid type of HuggingFace config.*\b{family.wrapper.model_type}\b",
            "vllm_needs_full_wrapper",
            f"This vLLM cannot load a text-only {family.name}",
            f"Set save_format to full_wrapper, or verify with vLLM {family.wrapper.text_only_since_vllm} or later.",
        )
        for family in FAMILIES
        if family.wrapper
    ),
    _Cause(
        rf"not initialized from checkpoint: \{{(?:'(?:{_OPTIONAL})'(?:, )?)+\}}",
        ONLY_OPTIONAL_WEIGHTS_MISSING,
        "vLLM's weight tracking takes optional biases, or aliases, for missing weights",
        "Serve without weight tracking.",
    ),
    _Cause(
        rf"not initialized from checkpoint: \{{(?:'(?:{_OPTIONAL}|{_EXPERT_INPUT_SCALES})'(?:, )?)+\}}",
        EXPERT_INPUT_SCALES_MISSING,
        "vLLM found no activation scales for the experts",
        "Try another backend or a later vLLM.",
    ),
    _Cause(
        r"Following weights were not initialized from checkpoint",
        "vllm_weights_missing",
        "vLLM found no tensors for some of the model's weights",
        "Check that the source has them. For a model without its vision tower, set modules.text_only.",
    ),
    _Cause(
        r"There is no module or parameter named|^KeyError: '[\w.]+\.(?:qweight|qzeros|g_idx|scales|weight\w*)'",
        "vllm_weights_unexpected",
        "vLLM has no place for a tensor of the checkpoint",
        "Add that module to modules.ignore, or try another backend or a later vLLM.",
    ),
    _Cause(
        r"is less than desired [GC]PU memory utilization",
        "vllm_out_of_memory",
        "Less memory is free than vLLM wants",
        "End what else uses the GPU, or lower serve.gpu_memory_utilization.",
    ),
    _Cause(
        r"No available memory for the cache blocks|larger than the available KV cache|exceeds available Mamba cache",
        "vllm_out_of_memory",
        "The KV cache does not fit",
        "Lower serve.max_model_len or serve.max_num_seqs, or give vLLM more: serve.gpu_memory_utilization, "
        "serve.kv_cache_memory_bytes or serve.tensor_parallel_size.",
    ),
    _Cause(
        r"OutOfMemoryError|CUDA (?:error: )?out of memory|can't allocate memory|^MemoryError|than requested memory",
        "vllm_out_of_memory",
        "vLLM ran out of memory",
        "Lower serve.gpu_memory_utilization or serve.max_num_seqs, set serve.enforce_eager, or use more GPUs.",
    ),
    _Cause(
        r"Error in memory profiling",
        "vllm_out_of_memory",
        "Another program used the GPU while vLLM measured it",
        "Give vLLM the GPU to itself, or set serve.kv_cache_memory_bytes.",
    ),
    _Cause(
        r"parser requires the `\w+` package",
        PARSER_UNAVAILABLE,
        "A parser needs a package that vLLM's environment lacks",
        "Install it beside vLLM, or set serve.reasoning_parser and serve.tool_call_parser to null.",
    ),
    _Cause(
        r"(?i)invalid (?:tool call|reasoning) parser|parser '[\w-]+' not found|parser could not locate",
        PARSER_UNAVAILABLE,
        "vLLM cannot use the parser",
        "Set serve.reasoning_parser and serve.tool_call_parser to parsers for this model, or to null.",
    ),
    _Cause(
        r"are not supported for now|does not recognize this architecture|error: unrecognized arguments",
        "vllm_too_old",
        "This vLLM does not know the model or an option",
        "Upgrade the verify pool's vLLM.",
    ),
    _Cause(
        r"provided PTX was compiled with an unsupported toolchain",
        "vllm_driver_too_old",
        "The NVIDIA driver is too old for a kernel that this checkpoint needs",
        "Upgrade the driver to one for the CUDA that vLLM was built with (13.2 for vLLM 0.35), or install that CUDA's "
        "forward-compatibility libraries and set VLLM_ENABLE_CUDA_COMPATIBILITY=1 on the worker.",
    ),
    _Cause(
        r"Failed to find a kernel that can implement|No \w+ MoE backend supports|is not supported for the current GPU",
        "vllm_no_kernel",
        "vLLM has no kernel for this checkpoint on this hardware",
        "Verify on a newer GPU, or change method.group_size or serve.tensor_parallel_size.",
    ),
)


@dataclass(frozen=True)
class LogFacts:
    kernels: list[Kernel]
    dtype: str | None
    kv_cache_tokens: int | None
    kv_cache_dtype: str | None


def read_facts(lines: Sequence[str]) -> LogFacts:
    text = "\n".join(lines)
    dtype = re.search(r"LLM engine .*?\bdtype=torch\.(\w+)", text)
    cache = re.search(r"KV cache size: ([\d,]+) tokens", text)
    cache_dtype = re.search(r"LLM engine .*?\bkv_cache_dtype=(?!auto)(\w+)", text)
    return LogFacts(
        kernels_in(text),
        dtype[1] if dtype else None,
        int(cache[1].replace(",", "")) if cache else None,
        cache_dtype[1] if cache_dtype else None,
    )


def explain_death(lines: Sequence[str], exit_code: int | None) -> QuantkilnError:
    """`exit_code` is None when the API server outlived its engine."""
    if known := known_failure(lines):
        return known
    # Once the engine has failed, the API server raises errors of its own.
    causes = _exceptions([line for line in lines if _INNER_PROCESS.search(line)]) or _exceptions(lines)
    if not causes and (
        exit_code in (-9, 137) or any("Failed core proc(s)" in line and ": -9" in line for line in lines)
    ):
        return QuantkilnError(
            "vllm_out_of_memory",
            f"vLLM was killed, as the system does when memory runs out. Its last line: {last_line(lines)}",
            "Free host memory. On unified memory, set serve.unified_memory or lower serve.gpu_memory_utilization.",
        )
    ending = "vLLM's engine died" if exit_code is None else f"vLLM exited with status {exit_code}"
    line = (causes or [last_line(lines)])[-1][:_LINE_LIMIT]
    return QuantkilnError("vllm_crashed", f"{ending}: {line}", "The job's log has all of vLLM's output.")


def known_failure(lines: Sequence[str]) -> QuantkilnError | None:
    # A traceback quotes source lines, with the messages in them.
    plain = [line for line in _plain(lines) if line[0] not in "\"'"]
    for cause in _CAUSES:
        if found := [line for line in plain if re.search(cause.pattern, line)]:
            return QuantkilnError(cause.code, f"{cause.summary}: {found[-1][:_LINE_LIMIT]}", cause.hint)
    return None


def last_line(lines: Sequence[str]) -> str:
    """Apart from the access log, which polling fills."""
    telling = [line for line in _plain(lines) if " HTTP/1.1" not in line]
    return telling[-1][:_LINE_LIMIT] if telling else "(it printed nothing)"


def _exceptions(lines: Sequence[str]) -> list[str]:
    return [line for line in _plain(lines) if _EXCEPTION.search(line) and not _ECHO.search(line)]


def _plain(lines: Sequence[str]) -> list[str]:
    """Without prefixes, and without warnings, which tell of what vLLM survived."""
    stripped = (_DECORATION.sub("", _DECORATION.sub("", line)).strip() for line in lines if "WARNING" not in line)
    return [line for line in stripped if line]
