"""The specs under `examples/`, offered as starting points."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from app.core.spec import Spec
from app.core.spec.files import read_spec_file


@dataclass(frozen=True)
class Preset:
    spec: Spec
    summary: str


@cache
def load_presets() -> dict[str, Preset]:
    """By file name. A file's opening comment is its summary."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "examples" if (package / "examples").is_dir() else package.parent / "examples"
    presets = {}
    for path in sorted(folder.glob("*.yaml"), key=lambda path: (path.stem != "demo", path.stem)):
        opening = path.read_text(encoding="utf-8").partition("\n")[0]
        summary = opening.removeprefix("#").strip().partition(". ")[0].rstrip(".") if opening.startswith("#") else ""
        presets[path.stem] = Preset(read_spec_file(path), summary)
    return presets
