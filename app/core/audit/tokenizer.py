"""Whether two differently written tokenizers, and their chat templates, are the same."""

from pathlib import Path
from typing import Any

from app.core.audit.findings import Findings
from app.core.errors import QuantkilnError
from app.core.model.files import read_json
from app.core.model.folder import folder_reader

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
_LOSSY_STEPS = ("Lowercase", "StripAccents")


def load_json(path: Path) -> dict[str, Any]:
    return read_json(path.name, folder_reader(path.parent))


def compare_tokenizers(original: Path, saved: Path, findings: Findings) -> None:
    try:
        before, after = _essence(load_json(original)), _essence(load_json(saved))
        settings = original.with_name(TOKENIZER_CONFIG_FILE)
        stated = load_json(settings) if settings.is_file() else {}
        # Saving folds what tokenizer_config.json states into tokenizer.json.
        declared = {int(key): item["content"] for key, item in stated.get("added_tokens_decoder", {}).items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise QuantkilnError("file_changed", f"{TOKENIZER_FILE} does not hold a tokenizer.", "") from None
    if after["added tokens"] == before["added tokens"] | declared:
        before["added tokens"] = after["added tokens"]
    if stated.get("add_bos_token") is not None and bool(after["framing"]) == bool(
        stated["add_bos_token"] or stated.get("add_eos_token")
    ):
        before["framing"] = after["framing"]
    changed = [aspect for aspect in before if before[aspect] != after[aspect]]
    if harmful := [aspect for aspect in changed if aspect != "splitting"]:
        findings.add("file_changed", f"{TOKENIZER_FILE} differs from the source's", *harmful)
    elif changed:
        # transformers 5 rebuilds these from the tokenizer's class, so it splits the source's text this way too.
        message = f"{TOKENIZER_FILE} has the source's vocabulary, but other rules to split or truncate text."
        findings.add("tokenizer_rewritten", message)
    else:
        findings.add("file_rewritten", "Files were rewritten", TOKENIZER_FILE)


def _essence(tokenizer: dict[str, Any]) -> dict[str, Any]:
    model = tokenizer["model"]
    return {
        "vocabulary": model["vocab"],
        "merges": [rule if isinstance(rule, str) else " ".join(rule) for rule in model.get("merges") or ()],
        "added tokens": {token["id"]: token["content"] for token in tokenizer.get("added_tokens") or ()},
        "framing": _framing(tokenizer.get("post_processor")),
        "case and accents": [step for step in _LOSSY_STEPS if step in str(tokenizer.get("normalizer"))],
        "byte-level steps": ["ByteLevel" in str(tokenizer.get(step)) for step in ("pre_tokenizer", "decoder")],
        "decoder": bool(tokenizer.get("decoder")),
        "splitting": [tokenizer.get(step) for step in ("normalizer", "pre_tokenizer", "truncation")],
    }


def _framing(processor: dict[str, Any] | None) -> list[str]:
    """The special tokens that are put around every text, such as BOS."""
    if not processor:
        return []
    own = [piece["SpecialToken"]["id"] for piece in processor.get("single", ()) if "SpecialToken" in piece]
    return own + [token for inner in processor.get("processors", ()) for token in _framing(inner)]
