"""Made-up reports of every kind, and two ways into the dashboard: an HTTP client and a browser."""

import re
import threading
from contextlib import contextmanager

import uvicorn

from app.cli.web import listen, url_of
from tests.support.servers import wait_for


def full_reports(scale=1.0, **verification):
    """Keyword arguments change the `verification` report."""
    layers = [
        {
            "layer": layer, "modules": 7, "error": scale * (0.1 + layer % 5 / 300),
            "worst_error": scale * (0.13 + layer % 3 / 90), "worst_module": f"model.layers.{layer}.mlp.down_proj",
        }
        for layer in range(24)
    ]  # fmt: skip
    rows = [
        {
            "concurrency": load, "requests": 2 * load, "input_tokens": 32, "output_tokens": 64,
            "tokens_per_second": rate * scale, "tokens_per_second_per_request": rate * scale / load,
            "ttft_ms": {"p50": 9 + load, "p95": 12 + load, "p99": 20 + load},
            "itl_ms": {"p50": 2 + load / 20, "p95": 9, "p99": 14}, "saturated": load == 128,
        }
        for load, rate in ((1, 400), (8, 2900), (32, 9000), (128, 10_000))
    ]  # fmt: skip
    score = {
        "subject": "quantized", "suite": "humaneval_plus", "mode": "greedy", "temperature": 0, "max_tokens": 768,
        "tasks": 164, "suite_tasks": 164, "passed": 82, "pass_at_1": 0.5, "interval": [0.424, 0.576],
        "base_pass_at_1": 0.55, "chat_template_kwargs": {}, "failed_tasks": [],
    }  # fmt: skip
    gate = {
        "passed": True, "engine": "vllm", "engine_version": "0.26.0", "gpu": "Test GPU", "gpu_count": 1,
        "verified": "W4A16", "startup_seconds": 31, "perplexity": 10 + scale, "baseline_perplexity": 10,
        "perplexity_ratio": 1 + scale / 10, "perplexity_ratio_interval": [1.05, 1.25], "top1_agreement": 0.81,
        "kl_divergence": 0.07, "samples": 16, "tokens": 8176,
        "limits": [{"name": "perplexity_ratio", "value": 1 + scale / 10, "limit": 1.5, "passed": True}],
        "probes": [{"name": "generation", "status": "passed", "detail": "It continued every prompt."}],
    }  # fmt: skip
    return {
        "audit": {"passed": True, "findings": [], "quantized_modules": 168, "error": 0.1 * scale, "layers": layers},
        "verification": gate | verification,
        "benchmark": {"engine": "vllm", "engine_version": "0.26.0", "tool": "vllm bench serve", "rows": rows},
        "evaluation": {"harness": "evalplus 0.3.1", "rows": [score]},
    }


def job_with(kiln, reports, error=None, **fields):
    """The id of a job that has ended with these reports."""
    job_id = kiln.submit(**fields)
    kiln.work("quantize")
    kiln.work("verify", error, reports)
    return job_id


def csrf_in(reply):
    return re.search(r'<meta name="csrf" content="(\w+)"', reply.text)[1]


def signed_in(kiln, role="admin"):
    """A client with a session and no key. Its `csrf` is the token for its forms."""
    client = kiln.client_as(None)
    form = {"key": kiln.keys[role], "csrf": csrf_in(client.get("/dashboard/sign-in"))}
    reply = client.post("/dashboard/sign-in", data=form)
    assert reply.url.path == "/dashboard/jobs", reply.text
    client.csrf = csrf_in(reply)
    return client


@contextmanager
def served(kiln):
    """The URL of a `kiln`, on loopback. As ever with it, no chore runs by itself."""
    server = uvicorn.Server(uvicorn.Config(kiln.app, lifespan="off", log_config=None, timeout_graceful_shutdown=5))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_for(lambda: server.started, "the server")
            yield url_of(listener)
        finally:
            server.should_exit = True
            thread.join()


def sign_in(page, url, key):
    page.goto(url)
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    page.wait_for_url("**/dashboard/jobs")
