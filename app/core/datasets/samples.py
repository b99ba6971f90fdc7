"""A sample is a text or a chat. Chats are read from the shapes in which they are commonly stored."""

import json
import re
from dataclasses import dataclass
from typing import Any

_ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user", "prompter": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "ai": "assistant",
    "model": "assistant", "bard": "assistant", "bing": "assistant", "function_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool", "function_response": "tool", "ipython": "tool",
}  # fmt: skip
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "message", "parts")
_TEMPLATE_KEYS = ("name", "tool_call_id", "reasoning_content")
_SURROGATES = re.compile("[\ud800-\udfff]")


class BadSampleError(ValueError):
    """Completes the sentence "Line 3 ..."."""


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None


Sample = str | Chat


def text_of(sample: Sample) -> str:
    """What a sample says, with no chat markup."""
    if isinstance(sample, str):
        return sample
    return "\n".join(message["content"] + str(message.get("tool_calls", "")) for message in sample.messages)


def as_row(sample: Sample) -> dict[str, Any]:
    if isinstance(sample, str):
        return {"text": sample}
    return {"messages": sample.messages} | ({"tools": sample.tools} if sample.tools else {})


def plain_name(name: object) -> str:
    """A column's name or a role, whatever its case, padding and separators."""
    return re.sub(r"[\s_-]+", "_", str(name).lstrip("\ufeff").strip().casefold())


def clean_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, int | float):
        return "" if value != value else str(value)  # pandas writes NaN for an empty cell.
    if not isinstance(value, str):
        raise BadSampleError(f"has a {type(value).__name__} where text belongs")
    text = value.replace("\r\n", "\n").replace("\r", "\n").strip()
    # JSON can spell half a surrogate pair, which no tokenizer takes.
    return text if text.isascii() else _SURROGATES.sub("\ufffd", text)


def is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    names = {plain_name(key) for key in value}
    return not names.isdisjoint(_ROLE_KEYS) and not names.isdisjoint((*_CONTENT_KEYS, "tool_calls"))


def read_messages(turns: list[Any]) -> list[dict[str, Any]]:
    """OpenAI's and ShareGPT's turns, as chat templates take them. Empty when nothing is said."""
    messages = [_read_message(turn) for turn in turns]
    return messages if any(message["content"] or "tool_calls" in message for message in messages) else []


def _read_message(turn: object) -> dict[str, Any]:
    if not isinstance(turn, dict) or not is_message(turn):
        raise BadSampleError(f"has the turn {turn!r:.60}, with neither `role` and `content` nor `from` and `value`")
    fields = {plain_name(key): value for key, value in turn.items() if value is not None}
    role = next((fields[key] for key in _ROLE_KEYS if key in fields), None)
    if plain_name(role) not in _ROLES:
        raise BadSampleError(f"has the role {role!r:.40}, which is not system, user, assistant or tool")
    content = next((fields[key] for key in _CONTENT_KEYS if key in fields), None)
    if isinstance(content, list):  # Parts. Only the language model is calibrated, so images are left out.
        parts = (clean_text(part.get("text") if isinstance(part, dict) else part) for part in content)
        content = "\n".join(filter(None, parts))
    message: dict[str, Any] = {"role": _ROLES[plain_name(role)], "content": clean_text(content)}
    if isinstance(fields.get("tool_calls"), list) and fields["tool_calls"]:
        message["tool_calls"] = [_with_decoded_arguments(call) for call in fields["tool_calls"]]
    return message | {key: clean_text(fields[key]) for key in _TEMPLATE_KEYS if key in fields}


def _with_decoded_arguments(call: Any) -> Any:
    """OpenAI stores a call's arguments as a JSON string; chat templates expect the object."""
    try:
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    except (KeyError, TypeError, ValueError, RecursionError):
        return call
