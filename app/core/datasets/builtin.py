"""`builtin:python`: prose and code from the running interpreter, so that calibration needs no network."""

import sysconfig
from collections.abc import Iterator
from pathlib import Path

from app.core.datasets.documents import passages

# Written by hand and present in every distribution, unlike `test`, `tkinter` and the generated `encodings`.
_PACKAGES = (
    "asyncio", "collections", "concurrent", "email", "http", "importlib", "json", "logging", "multiprocessing",
    "unittest", "urllib", "xml",
)  # fmt: skip


def python_texts() -> Iterator[str]:
    from pydoc_data.topics import topics

    library = Path(sysconfig.get_path("stdlib"))
    modules = [path for path in library.glob("*.py") if not path.name.startswith(("_sysconfig", "sitecustomize"))]
    modules += [path for package in _PACKAGES for path in (library / package).glob("*.py")]
    # Several topics quote the same section.
    paragraphs = dict.fromkeys(paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    yield from passages(paragraph + "\n" for paragraph in paragraphs)
    for path in sorted(modules):
        yield from passages(block + "\n" for block in path.read_text("utf-8", errors="replace").split("\n\n"))
