"""The model's own tokenizer and chat template."""

import json
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

from app.core.datasets.limits import dataset_error
from app.core.datasets.options import no_chat_template
from app.core.datasets.samples import Chat, Sample
from app.core.errors import QuantkilnError

# Some templates print today's date, which would give other tokens every day.
_TEMPLATE_DATE = date(2025, 1, 1)


class Encoder:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self._tokenizer = _load_tokenizer(folder, trust_remote_code)
        self._tokenizer.chat_template = self._tokenizer.chat_template or _processor_template(folder)
        self.folded_system_prompts = False
        bos = self._tokenizer.bos_token_id
        self.bos: int | None = bos if self._tokenizer("a")["input_ids"][0] == bos else None
        """The token that the tokenizer puts before every text, if any."""

    def encode(self, documents: Sequence[Sample]) -> list[list[int]]:
        texts = [text.rstrip() + "\n\n" if isinstance(text, str) else self._render(text) for text in documents]
        ids: list[list[int]] = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return ids

    def _render(self, chat: Chat) -> str:
        if not self._tokenizer.chat_template:
            raise no_chat_template()
        try:
            return self._apply_template(chat.messages, chat.tools)
        except Exception as error:  # A template may raise anything.
            reason = str(error).strip().partition("\n")[0].rstrip(".")
        if chat.messages[0]["role"] == "system" and len(chat.messages) > 1:
            system, first, *rest = chat.messages
            self.folded_system_prompts = True
            return self._render(
                Chat([first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest], chat.tools)
            )
        message = (
            f"The model's chat template refuses the chat that starts {chat.messages[0]['content']!r:.60}: {reason}."
        )
        raise dataset_error("chat_not_rendered", message, "Correct or remove the chats of that shape.")

    def _apply_template(self, messages: list[dict[str, Any]], tools: list[Any] | None) -> str:
        def render(turns: list[dict[str, Any]]) -> str:
            options = {"tools": tools, "tokenize": False, "strftime_now": _TEMPLATE_DATE.strftime}
            return str(self._tokenizer.apply_chat_template(turns, **options))

        # Templates of vision models want content in parts. Given a string, some raise and others print nothing.
        in_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        said = next((message["content"] for message in messages if message["role"] == "user"), "")[:32].strip()
        try:
            if said in (text := render(messages)):
                return text
        except (TypeError, AttributeError):
            pass
        if said in (text := render(in_parts)):
            return text
        raise ValueError("it leaves out what the user said")


def _load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    hint = "Put tokenizer.json and tokenizer_config.json beside the weights."
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, local_files_only=True)
    except Exception as error:  # The tokenizers library raises plain exceptions.
        message = f"The model's tokenizer does not load: {str(error).strip().partition(chr(10))[0]}"
        raise QuantkilnError("invalid_tokenizer", message, hint, "model") from error
    # With no files to read, transformers 5 builds a tokenizer that has only its special tokens.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 8:
        raise QuantkilnError("invalid_tokenizer", "The model has no tokenizer files.", hint, "model")
    return tokenizer


def _processor_template(folder: Path) -> Any:
    """Vision models keep the template with their processor, where tokenizers do not look."""
    for name in ("chat_template.json", "processor_config.json"):
        if (folder / name).is_file() and (template := json.loads((folder / name).read_bytes()).get("chat_template")):
            return template
    return None
