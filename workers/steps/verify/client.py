"""A model behind vLLM's OpenAI-compatible routes."""

import base64
import io
import re
import time
from collections.abc import Callable
from typing import Any

import httpx
import numpy as np

from app.core.proof.behaviour import Question, Reply
from app.core.proof.quality import TOP_K, Scores, Tokens
from workers.steps.verify.adapt import SERVED_NAME
from workers.steps.verify.subject import plain_image

# The model's generation_config.json would otherwise bring in sampling and penalties.
_GREEDY = {"model": SERVED_NAME, "temperature": 0, "repetition_penalty": 1.0}
# JSON has no NaN, so vLLM answers with the encoder's error instead.
_NOT_FINITE = re.compile(r"not JSON compliant")
_CLAMPED = -9999.0  # vLLM sends this for minus infinity.


class RefusedError(httpx.HTTPError):
    """An answer other than 200."""


class VllmClient:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def score(self, tokens: Tokens, progress: Callable[[int], None]) -> Scores:
        # One at a time: vLLM reserves no memory for a prompt's logits.
        parts = []
        for sequence in tokens:
            parts.append(self._score_one(sequence.tolist()))
            progress(len(parts))
        return Scores.join(parts)

    def continue_texts(self, prompts: list[list[int]], max_tokens: int) -> list[Reply]:
        try:
            response = self._post("completions", prompt=prompts, max_tokens=max_tokens, return_token_ids=True)
        except RefusedError as error:
            return [Reply(error=str(error)) for _ in prompts]
        return [Reply(tokens=choice["token_ids"], text=choice["text"]) for choice in response["choices"]]

    def answer(self, question: Question) -> Reply:
        options: dict[str, Any] = {"max_tokens": question.max_tokens, "return_token_ids": True}
        content: str | list[dict[str, Any]] = question.text
        if question.image_colour:
            image = {"type": "image_url", "image_url": {"url": _data_url(question.image_colour)}}
            content = [image, {"type": "text", "text": question.text}]
            options |= {"logprobs": True, "top_logprobs": TOP_K, "return_tokens_as_token_ids": True}
        if question.tools:
            options |= {"tools": question.tools, "tool_choice": "auto"}
        if question.template_options:
            options["chat_template_kwargs"] = question.template_options
        try:
            response = self._post("chat/completions", messages=[{"role": "user", "content": content}], **options)
        except RefusedError as error:
            return Reply(error=str(error))
        choice = response["choices"][0]
        message = choice["message"]
        likeliest = choice["logprobs"]["content"][0]["top_logprobs"] if question.image_colour else []
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        return Reply(
            prompt_tokens=response["prompt_token_ids"],
            tokens=choice["token_ids"] or [],
            text=message.get("content") or "",
            first_logprobs={int(entry["token"].removeprefix("token_id:")): entry["logprob"] for entry in likeliest},
            reasoning=message.get("reasoning") or message.get("reasoning_content") or "",
            tool_calls=[(call["name"], call["arguments"]) for call in calls],
        )

    def seconds_to_generate(self, prompt: list[int], count: int) -> float:
        # A lone request may be the first of its shape, and compile a kernel.
        self._post("completions", prompt=prompt, max_tokens=2, ignore_eos=True)
        began = time.perf_counter()
        self._post("completions", prompt=prompt, max_tokens=count, ignore_eos=True)
        return time.perf_counter() - began

    def _score_one(self, sequence: list[int]) -> Scores:
        shape = (1, len(sequence) - 1, TOP_K)
        scores = Scores(np.full(shape[:2], np.nan, np.float32), np.zeros(shape, np.int32), np.zeros(shape, np.float32))
        try:
            response = self._post("completions", prompt=sequence, max_tokens=1, prompt_logprobs=TOP_K)
        except RefusedError as error:
            if _NOT_FINITE.search(str(error)):
                return scores
            raise
        positions = response["choices"][0]["prompt_logprobs"][1:]
        for index, (target, listed) in enumerate(zip(sequence[1:], positions, strict=True)):
            logprobs = {int(token): entry["logprob"] for token, entry in listed.items()}
            if None in logprobs.values() or logprobs[target] <= _CLAMPED:
                continue
            best = sorted(logprobs, key=logprobs.__getitem__, reverse=True)[:TOP_K]
            scores.target_logprobs[0, index] = logprobs[target]
            scores.top_tokens[0, index] = best
            scores.top_logprobs[0, index] = [logprobs[token] for token in best]
        return scores

    def _post(self, route: str, **body: Any) -> Any:
        response = self._http.post(f"/v1/{route}", json=_GREEDY | body)
        if response.status_code != httpx.codes.OK:
            raise RefusedError(f"{response.status_code} {response.text[:300]}")
        return response.json()


def _data_url(colour: str) -> str:
    png = io.BytesIO()
    plain_image(colour).save(png, "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
