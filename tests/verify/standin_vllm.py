"""A stand-in for `vllm`, for what the real one cannot be made to do here: hang, die, overflow, or use several GPUs.

usage: standin_vllm.py FAULT serve MODEL ... | standin_vllm.py FAULT bench serve ...
It answers with the original's recorded scores. Its log lines and bodies follow vLLM 0.26's.
"""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

FAULT, *ARGUMENTS = sys.argv[1:]
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


def option(name, default=None):
    return ARGUMENTS[ARGUMENTS.index(name) + 1] if name in ARGUMENTS else default


def die(line):
    print(f"(EngineCore pid=7) ERROR 01-01 00:00:00 [core.py:1] {line}")
    print("(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above.", flush=True)
    os._exit(1)


def hang():
    print("(EngineCore pid=7) INFO 01-01 00:00:00 [pynccl.py:1] vLLM is using nccl==2.28", flush=True)
    time.sleep(3600)


def prompt_logprobs(prompt):
    evidence = Path(ARGUMENTS[1]).parent / "evidence"
    sample = [row[: len(prompt)] for row in np.load(evidence / "held_out.npy").tolist()].index(prompt)
    scores = {name: array[sample].tolist() for name, array in np.load(evidence / "baseline_scores.npz").items()}
    rows = zip(prompt[1:], scores["target_logprobs"], scores["top_tokens"], scores["top_logprobs"], strict=False)
    return [None] + [
        {token: {"logprob": value} for token, value in [(target, logprob), *zip(tokens, logprobs, strict=True)]}
        for target, logprob, tokens, logprobs in rows
    ]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"version": "0.26.0", "parallel": int(option("--tensor-parallel-size", 1)), "model": ARGUMENTS[1],
                     "replicas": int(option("--data-parallel-size", 1))})  # fmt: skip

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if FAULT == "hangs_on_request":
            hang()
        if FAULT == "dies_on_request":
            die("AttributeError: '_OpNamespace' '_C' object has no attribute 'cpu_gemm_wna16'")
        if isinstance(body.get("stop"), list) and len(body["stop"]) > 4:
            self.answer({"error": {"message": "List should have at most 4 items after validation"}}, 400)
        elif "prompt_logprobs" in body and FAULT == "overflows":
            self.answer({"error": {"message": "Out of range float values are not JSON compliant: nan"}}, 400)
        elif "prompt_logprobs" in body:
            self.answer({"choices": [{"prompt_logprobs": prompt_logprobs(body["prompt"])}]})
        else:
            tokens = [5] * 24 if FAULT == "loops" else list(range(24))
            choice = {"token_ids": tokens, "text": "words", "message": {"content": "words"}}
            self.answer({"choices": [choice] * 4, "prompt_token_ids": [1, 2, 3]})

    def answer(self, body, status=200):
        if self.path.startswith("/v1") and self.headers["Authorization"] != f"Bearer {os.environ['VLLM_API_KEY']}":
            status = 401
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def serve():
    # Like vLLM's engine, this child outlives a parent that dies.
    if FAULT == "hangs_at_start":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    engine = subprocess.Popen(["sleep", "3600"])
    with Path("pids").open("a") as pids:
        print(os.getpid(), engine.pid, file=pids)
    if FAULT == "hangs_at_start":
        hang()
    if FAULT == "out_of_memory" or (FAULT == "original_too_big" and ARGUMENTS[1].endswith("source")):
        die(OUT_OF_MEMORY)
    if FAULT.startswith("untracked:") and "--model-loader-extra-config" in ARGUMENTS:
        die(f"ValueError: Following weights were not initialized from checkpoint: {set(FAULT.split(':')[1:])}")
    if FAULT == "lacks_parser" and "--reasoning-parser" in ARGUMENTS:
        die("ImportError: The Cohere reasoning parser requires the `cohere_melody` package, which is not installed.")
    print("(EngineCore pid=7) INFO 01-01 00:00:00 [__init__.py:978] Using MarlinNvFp4LinearKernel for NVFP4 GEMM")
    ThreadingHTTPServer(("127.0.0.1", int(option("--port"))), Handler).serve_forever()


def bench():
    """Tensor parallelism makes a request faster, replicas add capacity, and the original runs at half the speed."""
    if FAULT == "hangs_under_load":
        hang()
    with urllib.request.urlopen(f"{option('--base-url')}/version") as response:
        server = json.load(response)
    count, length = int(option("--num-prompts")), int(option("--random-output-len", option("--sharegpt-output-len")))
    gap = 0.01 / server["parallel"] ** 0.5 * (2 if server["model"].endswith("source") else 1)
    running = min(int(option("--max-concurrency")), 8 * server["replicas"])
    result = {
        "completed": count - (FAULT == "drops_requests"), "errors": ["", "Internal Server Error"],
        "duration": count * length * gap / running, "input_lens": [32] * count, "output_lens": [length] * count,
        "ttfts": [gap] * count, "itls": [[gap] * (length - 1)] * count,
    }  # fmt: skip
    Path(option("--result-filename")).write_text(json.dumps(result))


if __name__ == "__main__":
    {"serve": serve, "bench": bench}[ARGUMENTS[0]]()
