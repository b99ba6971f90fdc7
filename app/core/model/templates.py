"""A model's chat templates, from every place that a loader may take one from."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import PurePosixPath

from app.core.model.files import MAX_JSON_BYTES, ReadStart, read_json

_JSON_HOLDERS = ("tokenizer_config.json", "chat_template.json", "processor_config.json")


def chat_templates(files: Collection[str], read_start: ReadStart) -> dict[str, set[str]]:
    """By name. Where two places disagree, a name has several."""
    templates: dict[str, set[str]] = defaultdict(set)
    for file in files:
        path = PurePosixPath(file)
        if file in _JSON_HOLDERS:
            stated = read_json(file, read_start).get("chat_template")
            for item in stated if isinstance(stated, list) else [{"template": stated}] if stated else []:
                if isinstance(item, dict):
                    templates[str(item.get("name", "default"))].add(str(item.get("template")).strip())
        elif file == "chat_template.jinja" or path.match("additional_chat_templates/*.jinja"):
            name = path.stem if path.parent.name else "default"
            templates[name].add(read_start(file, MAX_JSON_BYTES).decode(errors="replace").strip())
    return templates
