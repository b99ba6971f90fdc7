"""One point of a benchmark, measured by `vllm bench serve`."""

import contextlib
import json
import re
import time
import zlib
from pathlib import Path
from typing import Any

import httpx

from app.core.errors import QuantkilnError
from app.core.proof.benchmark import BenchmarkRow, Timing, row_of
from app.core.proof.vllm_log import last_line
from app.core.workloads import Point
from workers.steps.context import StepContext
from workers.steps.verify.adapt import SERVED_NAME
from workers.steps.verify.process import VllmProcess
from workers.steps.verify.server import Server

TOOL = "vllm bench serve"
_POLL_SECONDS = 2
_TOKEN_COUNTERS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\b.*$", re.MULTILINE)


def measure(context: StepContext, server: Server, point: Point) -> BenchmarkRow:
    result_file = context.folder / "bench-result.json"
    result_file.unlink(missing_ok=True)
    options = {
        "--backend": "openai",
        "--base-url": server.base_url,
        "--model": server.model,
        "--served-model-name": SERVED_NAME,
        "--max-concurrency": point.concurrency,
        "--num-prompts": point.requests,
        "--num-warmups": point.concurrency,
        "--temperature": 0,
        # Each point gets other prompts, or it would find the last one's in the prefix cache.
        "--seed": zlib.crc32(repr(point).encode()) >> 1,
        "--result-filename": result_file,
        **_dataset(point, context.folder),
    }
    switches = ["--ignore-eos", "--disable-tqdm", "--save-result", "--save-detailed"]
    switches += ["--trust-remote-code"] * context.spec.trust_remote_code
    command = [*server.program, "bench", "serve", *(str(word) for pair in options.items() for word in pair), *switches]
    process = VllmProcess(command, {"OPENAI_API_KEY": server.api_key, "VLLM_NO_USAGE_STATS": "1"}, context.folder)
    try:
        exit_code = _await_end(process, server)
    finally:
        process.stop()
    if exit_code or not result_file.exists():
        raise _failure(point, last_line(process.lines))
    result = json.loads(result_file.read_bytes())
    if result["completed"] < point.requests:
        reason = next(
            (error.strip().splitlines()[-1] for error in result["errors"] if error.strip()), "no reason given"
        )
        raise _failure(point, f"only {result['completed']} of {point.requests} requests completed ({reason})")
    return row_of(point, _timings(result), result["duration"])


def _dataset(point: Point, folder: Path) -> dict[str, object]:
    if not point.prompts:
        lengths = {"--random-input-len": point.input_tokens, "--random-output-len": point.output_tokens}
        return {"--dataset-name": "random", **lengths}
    # The `custom` data set needs pandas, which vLLM does not install.
    path = folder / "bench-prompts.json"
    chats = [{"conversations": [{"value": prompt}, {"value": "unused"}]} for prompt in point.prompts]
    path.write_text(json.dumps(chats), encoding="utf-8")
    return {"--dataset-name": "sharegpt", "--dataset-path": path, "--sharegpt-output-len": point.output_tokens}


def _await_end(process: VllmProcess, server: Server) -> int:
    """The tool waits six hours for an answer, so the server's token counters are watched instead."""
    counters: list[str] = []
    moved = time.monotonic()
    while (exit_code := process.wait(_POLL_SECONDS)) is None:
        with contextlib.suppress(httpx.TimeoutException):
            if (latest := _TOKEN_COUNTERS.findall(server.http.get("/metrics").text)) != counters:
                counters, moved = latest, time.monotonic()
        if time.monotonic() - moved > server.stall_seconds:
            raise server.hung()
    return exit_code


def _timings(result: dict[str, Any]) -> list[Timing]:
    columns = (result[key] for key in ("input_lens", "output_lens", "ttfts", "itls"))
    return [Timing(*request) for request in zip(*columns, strict=True)]


def _failure(point: Point, reason: str) -> QuantkilnError:
    hint = "The job's log has the tool's output. Lower benchmark.concurrency, or set benchmark to null, and retry."
    return QuantkilnError("benchmark_failed", f"`{TOOL}` failed at {point.describe()}: {reason}", hint)
