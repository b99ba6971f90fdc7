"""Every command and request that the product makes, in the parsers of the vLLM that it installs."""

import ast
import contextlib
import inspect
import json
import re
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import httpx
import numpy as np
import pytest

from app.core.errors import QuantkilnError
from app.core.families import FAMILIES
from app.core.hardware import Gpu
from app.core.proof.behaviour import Topic, questions
from app.core.protocol import StepRequest
from app.core.serving import build_serve_command, builder
from app.core.spec.evaluate import Mode, Suite
from app.core.spec.proof import WorkloadName
from app.core.workloads import points_of
from tests.support.hub_server import serving_on_loopback
from tests.support.shapes import shaped_model
from tests.support.steps import Build
from tests.support.vllm_installed import refusals_of
from workers.steps.evaluate import generation
from workers.steps.evaluate.suites import Task
from workers.steps.verify import adapt, benchmark
from workers.steps.verify.client import RefusedError, VllmClient

pytestmark = pytest.mark.slow

EVERY_SERVE_OPTION = {
    "dtype": "float16", "max_model_len": 2048, "tensor_parallel_size": 2, "data_parallel_size": 2,
    "peer_to_peer": False, "gpu_memory_utilization": 0.9, "kv_cache_memory_bytes": 2**30, "max_num_seqs": 8,
    "enforce_eager": True, "enable_prefix_caching": True,
}  # fmt: skip
# Between them, these jobs must draw every flag out of the product. A test below says when they no longer do.
JOBS = {
    "plain": ("llama", {}),
    "every-option": ("qwen3_5", {"serve": EVERY_SERVE_OPTION, "trust_remote_code": True}),
    "other-values": ("llama", {"serve": {"dtype": "bfloat16", "enable_prefix_caching": False, "unified_memory": True}}),
    "cached": ("llama", {"kv_cache": "fp8"}),
    "wrapped": ("qwen3_5_text", {"save_format": "full_wrapper"}),
}
PARSERS = {
    (field, getattr(family, field))
    for family in FAMILIES
    for field in ("tool_call_parser", "reasoning_parser")
    if getattr(family, field)
}

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
BAD_COMMANDS = {
    "unrecognized arguments": ["serve", "m", "--no-such-flag"],
    "not the full name": ["serve", "m", "--enforce-eag"],
    "invalid choice": ["serve", "m", "--dtype", "int3"],
    "invalid tool call parser": ["serve", "m", "--enable-auto-tool-choice", "--tool-call-parser", "unheard_of"],
    "invalid reasoning parser": ["serve", "m", "--reasoning-parser", "unheard_of"],
    "enable_weight_track": ["serve", "m", "--model-loader-extra-config", '{"enable_weight_track": true}'],
    "--no-such-option": ["bench", "serve", "--no-such-option"],
}
BAD_REQUESTS = {
    "ignores return_tokens": ("/v1/chat/completions", CHAT | {"return_tokens": True}),
    "ignores stream_options.usage": ("/v1/chat/completions", CHAT | {"stream": True, "stream_options": {"usage": 1}}),
    "at most 4": ("/v1/completions", {"model": "m", "prompt": "a", "stop": list("abcde")}),
    "top_p": ("/v1/completions", {"model": "m", "prompt": "a", "top_p": 2}),
}


def job_of(folder, model_type, **spec):
    model = shaped_model(folder / "model", model_type)
    return Build.of({"model": model, "benchmark": {"workloads": get_args(WorkloadName)}} | spec, folder / "work")


def serve_commands(job):
    """The published command, and the tested one on a worker with no GPU and on one with enough."""
    yield build_serve_command(job.spec, job.plan, "me/model").arguments
    for cards in (0, 4):
        facts = {"name": "card", "memory_bytes": 2**36, "compute_capability": "9.0"}
        gpus = [Gpu(index=index, uuid=str(index), **facts) for index in range(cards)]
        request = StepRequest(job_id="job", spec=job.spec, plan=job.plan, workspace=job.workspace, gpus=gpus)
        adaptation = adapt.adapt(request, adapt.layout_here(request), 8000, adapt.Concessions())
        yield build_serve_command(job.spec, job.plan, "me/model", adaptation).arguments


def bench_commands(job):
    """In vLLM's place stands a program that writes down its arguments, and gives no result."""
    folder = job.workspace.root
    program = [sys.executable, "-c", "import json, sys; json.dump(sys.argv[1:], open('words.json', 'w'))"]
    context = SimpleNamespace(folder=folder, spec=job.spec)
    http = httpx.Client(base_url="http://127.0.0.1", transport=httpx.MockTransport(lambda _: httpx.Response(200)))
    server = SimpleNamespace(
        program=program, base_url="http://127.0.0.1:8000", model=folder, api_key="key", http=http, stall_seconds=60
    )
    for point in points_of(job.spec.benchmark):
        with pytest.raises(QuantkilnError, match="failed at"):
            benchmark.measure(context, server, point)
        yield json.loads((folder / "words.json").read_text())


class Recorder(BaseHTTPRequestHandler):
    """Refuses whatever it does not have to answer for the client to send its next kind of request."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body))
        if body.get("ignore_eos"):
            status, text = 200, "{}"
        elif "messages" in body and not body.get("chat_template_kwargs"):
            status, text = 400, "you must provide a chat template"
        else:
            status, text = 400, "maximum context length"
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def requests_of(job):
    requests = []
    with serving_on_loopback(Recorder, requests=requests) as url, httpx.Client(base_url=url, trust_env=False) as http:
        client = VllmClient(http)
        with contextlib.suppress(RefusedError):
            client.score(np.arange(8).reshape(1, 8), lambda _: None)
        client.continue_texts([[1, 2], [3, 4]], 24)
        client.seconds_to_generate([1, 2], 64)
        for question in questions(job.plan, get_args(Topic)).values():
            client.answer(question)
        thinking = Mode(name="thinking", temperature=0.6, top_p=0.9, chat_template_kwargs={"enable_thinking": True})
        for suite in get_args(Suite):
            for mode in (Mode(name="greedy"), thinking):
                generator = generation.Generator(generation.Server(url, "key", "m", 60))
                with pytest.raises(QuantkilnError, match="context length"):
                    generator.answers([Task(suite, {"task_id": "0", "prompt": "def f():"})], mode, 768, 0, print)
    return requests


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    jobs = {name: job_of(tmp_path_factory.mktemp(name), kind, **spec) for name, (kind, spec) in JOBS.items()}
    commands = [words for job in jobs.values() for words in serve_commands(job)]
    commands += bench_commands(jobs["every-option"])
    for field, parser in sorted(PARSERS):
        commands += serve_commands(job_of(tmp_path_factory.mktemp(parser), "llama", serve={field: parser}))
    return SimpleNamespace(commands=commands, requests=requests_of(jobs["every-option"]))


@pytest.fixture(scope="module")
def refusals(sent):
    commands = {" ".join(words): words for words in sent.commands}
    requests = {json.dumps(request): request for request in sent.requests}
    return refusals_of(commands | BAD_COMMANDS, requests | BAD_REQUESTS)


def strings_in(module):
    tree = ast.parse(Path(inspect.getfile(module)).read_text())
    return {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def test_the_jobs_draw_out_every_flag_in_the_products_source(sent):
    strings = {text for module in (builder, adapt, benchmark) for text in strings_in(module)}
    flags = {text for text in strings if re.fullmatch(r"--[a-z][a-z-]+", text)}
    assert {"--max-model-len", "--port", "--num-prompts"} <= flags
    assert flags - {word for words in sent.commands for word in words} == set()


def test_every_method_of_the_client_is_drawn_on():
    methods = {name for name in vars(VllmClient) if not name.startswith("_")}
    assert methods == set(re.findall(r"\bclient\.(\w+)\(", inspect.getsource(requests_of)))


def test_vllm_accepts_every_command(sent, refusals):
    assert {words[0] for words in sent.commands} == {"serve", "bench"}
    assert {line: refusals[line] for line in map(" ".join, sent.commands) if refusals[line]} == {}


def test_vllm_accepts_every_request_and_knows_all_its_fields(sent, refusals):
    kinds = {(route, body.get("stream", False)) for route, body in sent.requests}
    assert kinds == {(route, stream) for route in ("/v1/completions", "/v1/chat/completions") for stream in (0, 1)}
    assert {line: refusals[line] for line in map(json.dumps, sent.requests) if refusals[line]} == {}


@pytest.mark.parametrize("reason", BAD_COMMANDS | BAD_REQUESTS)
def test_a_mistake_is_refused_for_its_own_reason(refusals, reason):
    assert reason in refusals[reason]
