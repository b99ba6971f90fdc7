import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import httpx
import pytest

from app.core.errors import InvalidSpecError, QuantkilnError
from app.core.proof.evaluation import wilson_interval
from app.core.spec import parse_spec
from app.core.spec.evaluate import Mode
from tests.support.hub_server import serving_on_loopback
from workers.steps.evaluate import checking, run_evaluation
from workers.steps.evaluate.checking import Marks, check_answer, check_answers
from workers.steps.evaluate.generation import Answer, Generator, Server
from workers.steps.evaluate.suites import Task, load_tasks, spread

slow = pytest.mark.slow

MOST_STOP_STRINGS = 4  # vLLM 0.35's limit.
DOUBLE = Task(
    "humaneval_plus",
    {
        "task_id": "Own/0", "entry_point": "double", "prompt": "def double(x):\n", "atol": 0,
        "canonical_solution": "    return 2 * x\n", "base_input": [[1], [2]], "plus_input": [[-3]],
    },
)  # fmt: skip
FAILS = Marks(base=False, plus=False)
PASSES = Marks(base=True, plus=True)


def double(body):
    return f"Here it is:\n```python\ndef double(x):\n    {body}\n```\nIt doubles."


def canonical(task):
    return f"```python\n{task.prompt}{task.problem['canonical_solution']}\n```"


def test_wilson_interval_matches_published_values():
    assert wilson_interval(81, 263) == (0.2553, 0.3662)  # Newcombe 1998, table II.
    assert wilson_interval(0, 20) == (0, 0.1611)


@pytest.mark.parametrize(
    "evaluate",
    [
        {"modes": [{"name": "a"}, {"name": "a", "temperature": 1}]},
        {"modes": [{"name": "a", "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}]},
        {"suites": ["mbpp_plus", "mbpp_plus"]},
    ],
)
def test_contradictory_options_are_refused(evaluate):
    with pytest.raises(InvalidSpecError):
        parse_spec({"model": "a/b", "evaluate": evaluate})


def test_a_limit_spreads_over_the_suite():
    assert spread(range(10), 3) == [0, 3, 6]
    assert spread(range(3), 10) == spread(range(3), None) == [0, 1, 2]


@slow
@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        pytest.param(double("return x + x"), PASSES, id="right"),
        pytest.param("Let me think.\n" * 3000 + double("return x + x"), PASSES, id="long-winded"),
        pytest.param(double("return abs(2 * x)"), Marks(base=True, plus=False), id="right-on-base-tests"),
        pytest.param(double("return x"), FAILS, id="wrong"),
        pytest.param("", FAILS, id="empty"),
        pytest.param("\0\ud800\n\n", FAILS, id="garbage"),
        pytest.param(double("while True: pass\n    return 0"), FAILS, id="endless"),
        pytest.param(
            double("import signal; signal.setitimer(0, 0)\n    while x: pass\n    return 0"), FAILS, id="deaf"
        ),
        pytest.param(double("big = bytes(5 * 2**30)\n    return 2 * x"), FAILS, id="memory-hungry"),
        pytest.param(double("import posix; posix.fork()\n    return 2 * x"), FAILS, id="forks"),
        pytest.param(double("import os; print('base\\nplus'); os._exit(0)\n    return 0"), FAILS, id="quits"),
    ],
)
def test_verdicts(sandbox, answer, verdict):
    assert check_answer(DOUBLE, answer) == verdict


@slow
def test_a_broken_harness_is_an_error_and_not_a_wrong_answer(sandbox):
    with pytest.raises(QuantkilnError, match="ZeroDivisionError"):
        check_answer(Task(DOUBLE.suite, DOUBLE.problem | {"canonical_solution": "    1 / 0"}), double("return 2 * x"))


@slow
def test_canonical_solutions_pass(suites):
    """All 542 are in benchmarks/canonical_solutions.py. These have oracles or inputs of their own."""
    wanted = {"HumanEval/2", "HumanEval/32", "Mbpp/2", "Mbpp/124", "Mbpp/581", "Mbpp/630", "Mbpp/737"}
    tasks = [task for suite in ("humaneval_plus", "mbpp_plus") for task in load_tasks(suite) if task.id in wanted]
    verdicts = check_answers(tasks, [canonical(task) for task in tasks])
    assert {task.id for task, verdict in zip(tasks, verdicts, strict=True) if verdict == PASSES} == wanted


class ScriptedModel(BaseHTTPRequestHandler):
    """No model that runs here can solve the tasks, so a script answers in vLLM's place."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"authorization": self.headers["Authorization"]})
        if len(body.get("stop") or ()) > MOST_STOP_STRINGS:
            status, text, finish_reason = 400, f"List should have at most {MOST_STOP_STRINGS} items", None
        else:
            status, text, finish_reason = self.server.script(body)
        self.send_response(status)
        self.end_headers()
        pieces = [(text[:9], None), (text[9:], finish_reason)]
        choices = [
            ({"delta": {"content": piece}} if "messages" in body else {"text": piece}) | {"finish_reason": finish}
            for piece, finish in pieces
        ]
        events = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
        self.wfile.write((f"{events}data: [DONE]\n\n" if status == 200 else text).encode())

    def log_message(self, *_):
        pass


@contextmanager
def evaluating(script, stall_seconds=120, **evaluate):
    spec = {"model": "a/b", "evaluate": {"limit": 2} | evaluate, "verify": {"stall_timeout_seconds": stall_seconds}}
    job = SimpleNamespace(spec=parse_spec(spec), reports={}, requests=[], warnings=[], progress=lambda *_: None)
    job.warn = job.warnings.append
    job.report = lambda name, report: job.reports.update({name: report.model_dump(mode="json")})
    with serving_on_loopback(ScriptedModel, script=script, requests=job.requests) as url:
        job.run = lambda subject="quantized": run_evaluation(job, url, "key", subject, subject)
        yield job


def task_in(body):
    asked = body["prompt"] if "prompt" in body else body["messages"][0]["content"]
    return next(task for task in load_tasks("humaneval_plus") if task.prompt.strip() in asked)


@slow
def test_modes_and_subjects_are_scored_apart(suites):
    def script(body):
        task = task_in(body)
        if body["chat_template_kwargs"]:  # A right draft in the thinking must not count.
            return 200, f"<think>{canonical(task)}</think>I give up", "length"
        return 200, canonical(task) if body["model"] == "original" or task.id == "HumanEval/0" else "No.", "stop"

    thinking = {"name": "thinking", "temperature": 0.4, "chat_template_kwargs": {"reasoning": True}, "max_tokens": 99}
    with evaluating(script, modes=[{"name": "greedy"}, thinking]) as job:
        job.run("quantized")
        job.run("original")
    rows = job.reports["evaluation"]["rows"]
    assert [(row["subject"], row["mode"], row["pass_at_1"], row["truncated"]) for row in rows] == [
        ("quantized", "greedy", 0.5, 0),
        ("quantized", "thinking", 0, 2),
        ("original", "greedy", 1, 0),
        ("original", "thinking", 0, 2),
    ]
    assert (rows[0]["tasks"], rows[0]["suite_tasks"], rows[0]["failed_tasks"]) == (2, 164, ["HumanEval/82"])
    sent = {(body["temperature"], body["max_tokens"], body["authorization"]) for body in job.requests}
    assert sent == {(0, 768, "Bearer key"), (0.4, 99, "Bearer key")}
    assert "cut off" in job.warnings[0]


@slow
def test_a_model_with_no_template_continues_the_prompt(suites):
    def script(body):
        if "messages" in body:
            return 400, "you must provide a chat template if the tokenizer does not define one.", None
        return 200, task_in(body).problem["canonical_solution"], "stop"

    with evaluating(script) as job:
        job.run()
    (row,) = job.reports["evaluation"]["rows"]
    assert (row["prompting"], row["pass_at_1"]) == ("completion", 1)


@pytest.mark.parametrize(
    ("suite", "text", "kept", "truncated"),
    [
        *(
            ("humaneval_plus", f"  pass{stop}x", "  pass", False)  # Each stop arrives split over two events.
            for stop in ("\nif __name__", "\nprint(", "\ndef ", "\nclass ", "\nimport ", "\nfrom ", "\nassert ")
        ),
        ("humaneval_plus", "    return x\nassert x\nprint(x)", "    return x", False),
        ("humaneval_plus", "    def inner():\n    import", "    def inner():\n    import", True),
        ("mbpp_plus", 'import re\ndef f(): 0\n"""', "import re\ndef f(): 0", False),
        ("mbpp_plus", "def f(): 0\ndef main(): 0", "def f(): 0", False),
    ],
)
def test_a_continuation_ends_at_the_first_of_its_suites_stops(suite, text, kept, truncated):
    with serving_on_loopback(ScriptedModel, script=lambda _: (200, text, "length"), requests=[]) as url:
        generator = Generator(Server(url, "key", "model", 60))
        generator.chat = False
        answers = generator.answers([Task(suite, DOUBLE.problem)], Mode(name="greedy"), 16, 0, lambda _: None)
    assert answers == [Answer(DOUBLE.prompt + kept, truncated)]


@slow
@pytest.mark.parametrize(
    ("reply", "code"),
    [((200, "def half", None), "evaluation_interrupted"), ((500, "oops", None), "evaluation_refused")],
)
def test_a_failing_server_gives_no_score(suites, reply, code):
    with evaluating(lambda _: reply) as job, pytest.raises(QuantkilnError) as caught:
        job.run()
    assert (caught.value.problem.code, job.reports) == (code, {})


@slow
def test_a_silent_server_times_out(suites):
    released = threading.Event()
    with evaluating(lambda _: released.wait() and (500, "", None), stall_seconds=1) as job:
        with pytest.raises(httpx.ReadTimeout):
            job.run()
        released.set()


def test_without_a_sandbox_nothing_is_generated(monkeypatch):
    monkeypatch.setenv("QUANTKILN_BWRAP", "/no/such/bwrap")
    with evaluating(None) as job, pytest.raises(QuantkilnError) as caught:
        job.run()
    assert (caught.value.problem.code, job.requests) == ("sandbox_unavailable", [])
    with pytest.raises(QuantkilnError, match="sandbox"):
        checking.check_answer(DOUBLE, double("return 2 * x"))
