"""A model in this process, run by transformers."""

import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from app.core.proof.behaviour import Question, Reply
from app.core.proof.quality import TOP_K, Scores, Tokens
from workers.steps.verify.subject import plain_image

_GPU_BATCH_LOGITS = 2**28
_SOFTMAX_POSITIONS = 256
_PROMPT_ENDING_TOKENS = 6
_TOO_SLOW = "it generates too slowly on this machine"


class LocalModel:
    def __init__(self, model: Any, folder: Path, trust_remote_code: bool, images: bool) -> None:
        self.model = model
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        self.processor: Any = None
        if images or any(folder.glob("chat_template.json")):
            self.processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
        # As in vLLM, the processor's template comes first.
        self._templated = self.processor if getattr(self.processor, "chat_template", None) else self.tokenizer
        self._deadline: float | None = None
        stops = model.generation_config.eos_token_id
        self._stops = sorted({*(stops if isinstance(stops, list) else [stops]), self.tokenizer.eos_token_id} - {None})
        # The model's own settings would bring in sampling and penalties.
        model.generation_config = transformers.GenerationConfig(pad_token_id=self._stops[0] if self._stops else 0)

    @property
    def chat_template(self) -> str:
        return str(self._templated.chat_template or "")

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if torch.cuda.device_count() else "cpu")

    def limit_generation(self, seconds: float) -> None:
        """An offloaded model takes seconds a token. Replies that the limit cuts short carry an error."""
        self._deadline = time.monotonic() + seconds

    @torch.inference_mode()
    def score(self, tokens: Tokens, progress: Callable[[int], None]) -> Scores:
        logits_a_sequence = tokens.shape[1] * self.model.config.get_text_config().vocab_size
        size = max(_GPU_BATCH_LOGITS // logits_a_sequence, 1) if self.device.type == "cuda" else 1
        parts: list[Scores] = []
        for batch in torch.split(torch.from_numpy(tokens).to(self.device), size):
            logits = self.model(input_ids=batch, use_cache=False).logits
            parts += [_scores_of(logits[row, :-1], batch[row, 1:]) for row in range(len(batch))]
            progress(len(parts))
        return Scores.join(parts)

    def continue_texts(self, prompts: list[list[int]], max_tokens: int) -> list[Reply]:
        return self._generate(self._inputs(prompts), max_tokens)

    def answer(self, question: Question) -> Reply:
        try:
            inputs = self._render(question)
        except Exception as error:  # A template is the model's own code, and may raise anything.
            traceback.print_exc()
            return Reply(error=f"{type(error).__name__}: {str(error)[:200]}")
        return self._generate(inputs, question.max_tokens)[0]

    def seconds_to_generate(self, prompt: list[int], count: int) -> float:
        return self.time_tokens([prompt], count)[-1]

    def time_tokens(self, prompts: list[list[int]], count: int) -> list[float]:
        """The seconds from the start to each token of one batch, whose prompts have one length."""
        times: list[float] = []

        def clock(input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            input_ids[0, -1].item()  # Waits for the GPU.
            times.append(time.perf_counter() - began)
            return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

        began = time.perf_counter()
        criteria = transformers.StoppingCriteriaList([clock])
        self.model.generate(**self._inputs(prompts), max_new_tokens=count, stopping_criteria=criteria)
        return times

    def _inputs(self, prompts: list[list[int]]) -> dict[str, Any]:
        ids = torch.tensor(prompts, device=self.device)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def _render(self, question: Question) -> dict[str, Any]:
        options: dict[str, Any] = {"tokenize": False, "add_generation_prompt": True, **question.template_options}
        if question.tools:
            options["tools"] = question.tools

        def render(content: object) -> str:
            return str(self._templated.apply_chat_template([{"role": "user", "content": content}], **options))

        parts = [{"type": "text", "text": question.text}]
        if question.image_colour:
            prompt, image = render([{"type": "image"}, *parts]), plain_image(question.image_colour)
            inputs = self.processor(text=[prompt], images=[[image]], add_special_tokens=False, return_tensors="pt")
            return dict(inputs.to(self.device, dtype=self.model.dtype))
        # Some templates take only a string, and others only a list of parts.
        if question.text not in (prompt := render(question.text)):
            prompt = render(parts)
        return self._inputs([self.tokenizer.encode(prompt, add_special_tokens=False)])

    def _generate(self, inputs: dict[str, Any], max_tokens: int) -> list[Reply]:
        replies = [
            Reply(prompt_tokens=prompt, prompt_ending=self.tokenizer.decode(prompt[-_PROMPT_ENDING_TOKENS:]))
            for prompt in inputs["input_ids"].tolist()
        ]
        seconds = None if self._deadline is None else self._deadline - time.monotonic()
        if seconds is not None and seconds <= 0:
            return [reply.model_copy(update={"error": _TOO_SLOW}) for reply in replies]
        output = self.model.generate(
            **inputs,
            max_new_tokens=max_tokens,
            max_time=seconds,
            eos_token_id=self._stops or None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = output.logits[0].float().log_softmax(dim=-1).topk(TOP_K)
        for row, reply in enumerate(replies):
            tokens = output.sequences[row, len(reply.prompt_tokens) :].tolist()
            end = next((index for index, token in enumerate(tokens) if token in self._stops), len(tokens))
            reply.tokens = tokens[: end + 1]
            reply.text = self.tokenizer.decode(tokens[:end], skip_special_tokens=True)
            reply.marked_text = self.tokenizer.decode(tokens[:end])
            reply.first_logprobs = dict(zip(best.indices[row].tolist(), best.values[row].tolist(), strict=True))
            if end == len(tokens) < max_tokens:
                reply.error = _TOO_SLOW
        return replies


def _scores_of(logits: torch.Tensor, targets: torch.Tensor) -> Scores:
    """Work in slices, as float32 logits of a long sequence take gigabytes."""
    slices = []
    for part, wanted in zip(*(torch.split(whole, _SOFTMAX_POSITIONS) for whole in (logits, targets)), strict=True):
        logprobs = part.float().log_softmax(dim=-1)
        best = logprobs.topk(TOP_K)
        slices.append((logprobs.gather(1, wanted.to(part.device)[:, None])[:, 0], best.indices.int(), best.values))
    return Scores(*(torch.cat(column)[None].cpu().numpy() for column in zip(*slices, strict=True)))
