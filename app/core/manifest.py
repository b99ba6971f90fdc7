"""The sha256 manifest that travels with a checkpoint."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel

CARD_FILE = "README.md"


class ManifestEntry(BaseModel):
    path: str
    size: int
    sha256: str


def sha256_of(path: Path, on_bytes: Callable[[int], None] | None = None) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(2**20):
            digest.update(piece)
            if on_bytes:
                on_bytes(len(piece))
    return digest.hexdigest()
