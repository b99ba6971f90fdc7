"""Ask the server for one answer to each task, many at a time."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from app.core.errors import QuantkilnError
from app.core.spec.evaluate import Mode
from workers.steps.evaluate.suites import Task

# EvalPlus's prompt and stop sequences, so that scores can be compared with its leaderboard.
_INSTRUCTION = (
    "Please provide a self-contained Python script that solves the following problem in a markdown code block:"
)
_STOPS = ["\nif __name__", "\ndef main(", "\nprint("]
_SUITE_STOPS = {
    "humaneval_plus": ["\ndef ", "\nclass ", "\nimport ", "\nfrom ", "\nassert "],
    "mbpp_plus": ['\n"""', "\nassert"],
}
_END_OF_THINKING = ("</think>", "<|END_THINKING|>", "[/THINK]")
_CONCURRENCY = 96
_LOG_HINT = "The job's log has vLLM's own. `retry` verifies again without quantizing again."


@dataclass(frozen=True)
class Server:
    base_url: str
    api_key: str
    model: str
    stall_seconds: float


@dataclass(frozen=True)
class Answer:
    text: str
    truncated: bool


class Generator:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._last_heard = time.monotonic()
        self.chat = True
        """False once the server has said that the model has no chat template."""

    def answers(
        self, tasks: Sequence[Task], mode: Mode, max_tokens: int, seed: int, on_answer: Callable[[int], None]
    ) -> list[Answer]:
        """httpx's errors are left to the caller, which has the server's log to explain them with."""
        sampling = {"temperature": mode.temperature, "top_p": mode.top_p, "max_tokens": max_tokens, "seed": seed}
        try:
            return asyncio.run(self._answer_all(tasks, mode, sampling, on_answer))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _answer_all(
        self, tasks: Sequence[Task], mode: Mode, sampling: dict[str, Any], on_answer: Callable[[int], None]
    ) -> list[Answer]:
        answers: dict[str, Answer] = {}
        waiting = iter(tasks)

        async def work(client: httpx.AsyncClient) -> None:
            for task in waiting:
                answers[task.id] = await self._answer(client, task, mode, sampling)
                on_answer(len(answers))

        client = httpx.AsyncClient(
            base_url=self._server.base_url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {self._server.api_key}"},
            timeout=None,  # A request may wait long for its turn, so the server is watched as a whole.
            limits=httpx.Limits(max_connections=_CONCURRENCY, max_keepalive_connections=0),
            trust_env=False,
        )
        self._last_heard = time.monotonic()
        async with client, asyncio.TaskGroup() as group:
            watchdog = group.create_task(self._watch())
            await asyncio.wait([group.create_task(work(client)) for _ in range(_CONCURRENCY)])
            watchdog.cancel()
        return [answers[task.id] for task in tasks]

    async def _watch(self) -> None:
        while (left := self._last_heard + self._server.stall_seconds - time.monotonic()) > 0:
            await asyncio.sleep(left)
        raise httpx.ReadTimeout(f"vLLM sent no token for {self._server.stall_seconds:g} s.")

    async def _answer(self, client: httpx.AsyncClient, task: Task, mode: Mode, sampling: dict[str, Any]) -> Answer:
        chat = self.chat
        body = {"model": self._server.model, "stream": True, **sampling, **_prompt(task, mode, chat)}
        async with client.stream("POST", "/v1/chat/completions" if chat else "/v1/completions", json=body) as response:
            if response.is_success:
                stops = [] if chat else _STOPS + _SUITE_STOPS[task.suite]
                text, truncated = await self._read_stream(response, stops)
                return Answer(_after_thinking(text) if chat else task.prompt + text, truncated)
            refusal = (await response.aread()).decode(errors="replace")
        if chat and "must provide a chat template" in refusal and not mode.chat_template_kwargs:
            self.chat = False
            return await self._answer(client, task, mode, sampling)
        if "context length" in refusal and sampling["max_tokens"]:
            # An unusually long task. With no limit, vLLM lets the answer fill what is left of the context.
            return await self._answer(client, task, mode, sampling | {"max_tokens": None})
        message = f"vLLM answered {task.id} in mode {mode.name!r} with status {response.status_code}: {refusal[:400]}"
        hint = "Check the mode's settings and serve.max_model_len." if response.is_client_error else _LOG_HINT
        raise QuantkilnError("evaluation_refused", message, hint, "evaluate")

    async def _read_stream(self, response: httpx.Response, stops: Sequence[str]) -> tuple[str, bool]:
        """vLLM 0.35 refuses more than four stop strings, so the text is cut here. Hanging up ends the generation."""
        text = ""
        finish_reason = line = None
        async for line in response.aiter_lines():
            if not line.startswith("data: {"):
                continue
            self._last_heard = time.monotonic()
            event = json.loads(line.removeprefix("data: "))
            if "error" in event:
                break
            for choice in event["choices"]:
                text += choice.get("text") or choice.get("delta", {}).get("content") or ""
                finish_reason = choice.get("finish_reason") or finish_reason
            if found := [text.index(stop) for stop in stops if stop in text]:
                return text[: min(found)], False
        # Half an answer would be scored as a wrong one.
        if finish_reason in (None, "abort", "error"):
            message = f"vLLM broke off an answer to a coding task. {(line or '')[:400]}".strip()
            raise QuantkilnError("evaluation_interrupted", message, _LOG_HINT)
        return text, finish_reason == "length"


def _prompt(task: Task, mode: Mode, chat: bool) -> dict[str, Any]:
    if not chat:
        return {"prompt": task.prompt}
    message = {"role": "user", "content": f"{_INSTRUCTION}\n```python\n{task.prompt.strip()}\n```"}
    return {"messages": [message], "chat_template_kwargs": mode.chat_template_kwargs}


def _after_thinking(text: str) -> str:
    """Without a reasoning parser the thinking arrives with the answer, and its drafts must not be scored."""
    for marker in _END_OF_THINKING:
        text = text.rpartition(marker)[2]
    return text
