"""What every store does."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from app.core.errors import QuantkilnError
from app.core.redaction import redact

CHUNK_BYTES = 2**20

OnBytes = Callable[[int], None]
"""Told of each piece of a transfer. It may raise, to stop the transfer."""


class StorageError(QuantkilnError):
    def __init__(self, reason: object) -> None:
        hint = "Check QUANTKILN_STORAGE_URL, its credentials and its free space."
        super().__init__("storage_unavailable", redact(f"The store failed: {reason}"), hint)


class MissingFileError(QuantkilnError):
    def __init__(self, key: str) -> None:
        hint = "Restore the store from a backup, or submit the job again with `reuse: false`."
        super().__init__("stored_file_missing", f"{key} is no longer in the store.", hint)


class Store(Protocol):
    def put(self, key: str, path: Path, on_bytes: OnBytes) -> None:
        """Store a file. The caller must not change it afterwards."""

    def get(self, key: str, path: Path, on_bytes: OnBytes) -> None:
        """Make a stored file readable at `path`. The caller must not change it."""

    def stream(self, key: str, start: int, length: int) -> Iterator[bytes]:
        """Part of a file. A missing file raises here, before the first piece is asked for."""

    def delete(self, prefix: str) -> None:
        """Remove a folder, if it is there."""

    def check(self) -> None:
        """Raise unless the store can be used."""
