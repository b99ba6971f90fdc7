"""Tokenizer, template, processor, generation, code and licence files."""

import filecmp
import re
from pathlib import Path
from typing import Any

from app.core.audit.findings import Findings
from app.core.audit.model_config import as_set, describe_change, flatten
from app.core.audit.tokenizer import (
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    compare_tokenizers,
    load_json,
)
from app.core.errors import QuantkilnError
from app.core.model.contents import Contents
from app.core.model.files import ModelFiles, is_processor_file
from app.core.model.folder import folder_reader
from app.core.model.naming import Namespace
from app.core.model.templates import chat_templates

GENERATION_FILE = "generation_config.json"
_FOLDED_INTO_TOKENIZER = ("vocab.json", "merges.txt", "vocab.txt", "special_tokens_map.json", "added_tokens.json")
_PROCESSOR_SECTIONS = {
    "preprocessor_config.json": "image_processor",
    "video_preprocessor_config.json": "video_processor",
}
_TOKENIZER_SETTINGS = ("bos_token", "eos_token", "add_bos_token", "add_eos_token", "add_prefix_space")
_GENERATION_BOOKKEEPING = ("transformers_version", "do_sample", "use_cache", "pad_token_id", "_from_model_config")
_GENERATION_DEFAULTS = {
    "temperature": 1,
    "top_p": 1,
    "top_k": 50,
    "repetition_penalty": 1,
    "min_p": 0,
    "max_new_tokens": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "forced_eos_token_id"), ()),
}
_PIXEL_LIMITS = {"min_pixels": "size.shortest_edge", "max_pixels": "size.longest_edge"}  # Old and new spellings.


class SideFiles:
    def __init__(self, folder: Path, files: ModelFiles, findings: Findings) -> None:
        self._folder, self._files, self._findings = folder, files, findings

    def check(self, contents: Contents, source: Path, wrapper: Path | None) -> None:
        originals = {name: source / name for name in contents.side_files}
        originals |= {name: wrapper / name for name in contents.lent_files} if wrapper else {}
        for name, original in originals.items():
            try:
                if name not in self._files.sizes:
                    self._judge_missing(name, original)
                elif not filecmp.cmp(original, self._folder / name, shallow=False):
                    self._judge_changed(name, original)
            except QuantkilnError as error:
                self._findings.add("file_changed", error.problem.message)
        try:
            self._check_templates(contents.source.files, source)
            self._check_added(originals)
        except QuantkilnError as error:
            self._findings.add("file_changed", error.problem.message)
        if contents.naming.namespace is Namespace.WRAPPED and not any(map(is_processor_file, self._files.sizes)):
            self._findings.add("missing_file", "The composite class cannot start without a processor config.")

    def _judge_missing(self, name: str, original: Path) -> None:
        if name in _PROCESSOR_SECTIONS and (section := self._processor_section(name)):
            self._compare_processor(name, load_json(original), section)
            return
        folded = TOKENIZER_FILE in self._files.sizes and (name in _FOLDED_INTO_TOKENIZER or name.endswith(".model"))
        needed = (
            name in (TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, GENERATION_FILE, *_FOLDED_INTO_TOKENIZER)
            or name.endswith((".model", ".tiktoken"))
            or is_processor_file(name)
            or (name.endswith(".py") and self._is_imported(name.removesuffix(".py")))
        )
        if needed and not folded:
            self._findings.add("missing_file", "Files that loaders need are missing", name)
        else:
            self._findings.add("file_rewritten", "Files of the source were left out or folded into others", name)

    def _is_imported(self, module: str) -> bool:
        """By an `auto_map`, or by code that is still there."""
        mention = re.compile(rf'["-]{re.escape(module)}\.\w+"|from \.{re.escape(module)} import'.encode())
        readers = (name for name in self._files.sizes if name.endswith(("config.json", ".py")))
        return any(mention.search((self._folder / name).read_bytes()) for name in readers)

    def _judge_changed(self, name: str, original: Path) -> None:
        saved = self._folder / name
        if name == TOKENIZER_FILE:
            compare_tokenizers(original, saved, self._findings)
        elif name == TOKENIZER_CONFIG_FILE or name == "special_tokens_map.json":
            self._compare_special_tokens(name, load_json(original), load_json(saved))
        elif name == GENERATION_FILE:
            self._compare_generation(load_json(original), load_json(saved))
        elif is_processor_file(name):
            self._compare_processor(name, load_json(original), load_json(saved))
        elif self._is_harmless_change(name, original, saved):
            self._findings.add("file_rewritten", "Files were rewritten", name)
        else:
            self._findings.add("file_changed", "Files differ from the source's", name)

    @staticmethod
    def _is_harmless_change(name: str, original: Path, saved: Path) -> bool:
        if "chat_template" in name:  # Compared apart, wherever they stand.
            return True
        if name in ("vocab.json", "added_tokens.json"):
            return load_json(original) == load_json(saved)
        if name == "merges.txt":
            rules = [path.read_bytes().splitlines() for path in (original, saved)]
            before, after = ([line for line in lines if not line.startswith(b"#version")] for lines in rules)
            return before == after
        is_licence = name.upper().startswith(("LICENSE", "LICENCE", "NOTICE"))
        return not (is_licence or name.endswith((".py", ".model", ".tiktoken", "vocab.txt", "tekken.json")))

    def _processor_section(self, name: str) -> dict[str, Any] | None:
        """transformers 5 nests the image and video processors in one file."""
        if "processor_config.json" not in self._files.sizes:
            return None
        section = load_json(self._folder / "processor_config.json").get(_PROCESSOR_SECTIONS[name])
        return section if isinstance(section, dict) else None

    def _compare_processor(self, name: str, original: dict[str, Any], saved: dict[str, Any]) -> None:
        before, after = flatten(original), flatten(saved)
        for key, value in before.items():
            if respelled := _PIXEL_LIMITS.get(key.rpartition(".")[2]):
                after[key] = after.get(key) or after.get(respelled) or value
        before = {key: True for key in after if key.endswith(("do_normalize", "do_rescale"))} | before
        # Class names change with transformers' version.
        keys = [key for key in before if not key.endswith(("_type", "_class", "_version"))]
        self._report(name, before, after, [key for key in keys if before[key] not in (None, after.get(key))])

    def _compare_special_tokens(self, name: str, original: dict[str, Any], saved: dict[str, Any]) -> None:
        before, after = (
            {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
            for settings in (original, saved)
        )
        before = {"add_eos_token": False} | before
        for side, settings in ((before, original), (after, saved)):
            side |= flatten({"added_tokens_decoder": settings.get("added_tokens_decoder")})
        renamed = [
            key for key in before.keys() & after.keys() if key.endswith(".content") and before[key] != after[key]
        ]
        # transformers 5 moves the switches into tokenizer.json's post-processor, which is compared there.
        stated = [key for key in _TOKENIZER_SETTINGS if before.get(key) is not None]
        changed = [key for key in stated if before[key] != after.get(key)]
        changed = [key for key in changed if key[:4] != "add_" or after.get(key) is not None]
        self._report(name, before, after, changed + sorted(renamed))

    def _compare_generation(self, before: dict[str, Any], after: dict[str, Any]) -> None:
        changed = []
        for key in (before.keys() | _GENERATION_DEFAULTS.keys()) - set(_GENERATION_BOOKKEEPING):
            default = _GENERATION_DEFAULTS.get(key)
            old, new = (default if side.get(key) is None else side[key] for side in (before, after))
            if old is not None and as_set(old) != as_set(new) and old != new and (old or new):
                changed.append(key)
        self._report(GENERATION_FILE, before, after, changed)

    def _report(self, name: str, before: dict[str, Any], after: dict[str, Any], changed: list[str]) -> None:
        if changed:
            changes = [describe_change(key, before.get(key), after.get(key)) for key in changed]
            self._findings.add("file_changed", f"{name} differs from the source's", *changes)
        else:
            self._findings.add("file_rewritten", "Files were rewritten", name)

    def _check_templates(self, source_files: ModelFiles, source: Path) -> None:
        before = chat_templates(source_files.side_files, folder_reader(source))
        after = chat_templates(self._files.side_files, folder_reader(self._folder))
        for name in before.keys() | after.keys():
            if name not in after:
                self._findings.add("missing_file", "Chat templates are missing", name)
            elif not after[name] <= before.get(name, set()):
                self._findings.add("file_changed", "Chat templates differ from the source's", name)

    def _check_added(self, originals: dict[str, Path]) -> None:
        """Files that the source lacks, and that loaders would obey."""
        if "adapter_config.json" in self._files.sizes and "adapter_config.json" not in originals:
            self._findings.add(
                "leftover_file", "transformers would load the folder as an adapter", "adapter_config.json"
            )
        if GENERATION_FILE in self._files.sizes and GENERATION_FILE not in originals:
            stops = as_set(load_json(self._folder / GENERATION_FILE).get("eos_token_id"))
            if stops and not as_set(self._files.text_config.get("eos_token_id")) <= stops:
                self._findings.add("file_changed", f"{GENERATION_FILE} is new and lacks the config's eos_token_id.")
