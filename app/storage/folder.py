"""A store in a folder. On one file system it links files instead of copying them."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from app.storage.base import CHUNK_BYTES, MissingFileError, OnBytes, StorageError


class FolderStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def put(self, key: str, path: Path, on_bytes: OnBytes) -> None:
        target = self.root / key
        with _as_storage_error():
            # A file that has another name could still be changed through it.
            _transfer(path, target, on_bytes, may_link=not path.is_symlink() and path.stat().st_nlink == 1)
            _sync(target)
            _sync(target.parent)

    def get(self, key: str, path: Path, on_bytes: OnBytes) -> None:
        with _as_storage_error():
            _transfer(self._existing(key), path, on_bytes, may_link=True)

    def stream(self, key: str, start: int, length: int) -> Iterator[bytes]:
        with _as_storage_error():
            return _pieces(self._existing(key).open("rb"), start, length)

    def delete(self, prefix: str) -> None:
        with _as_storage_error(), suppress(FileNotFoundError):
            shutil.rmtree(self.root / prefix)

    def check(self) -> None:
        with _as_storage_error():
            self.root.mkdir(parents=True, exist_ok=True)
        if not os.access(self.root, os.R_OK | os.W_OK):
            raise StorageError(f"{self.root} is not writable.")

    def _existing(self, key: str) -> Path:
        if not (self.root / key).is_file():
            raise MissingFileError(key)
        return self.root / key


@contextmanager
def _as_storage_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # Trying again would not help, and it has a code of its own.
            raise
        raise StorageError(error) from error


def _transfer(source: Path, target: Path, on_bytes: OnBytes, *, may_link: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    size = source.stat().st_size
    if may_link:
        with suppress(OSError):  # Another file system.
            target.hardlink_to(source)
    if target.exists():
        on_bytes(size)
        return
    with target.open("wb") as copy:
        for piece in _pieces(source.open("rb"), 0, size):
            copy.write(piece)
            on_bytes(len(piece))


def _pieces(file: BinaryIO, start: int, length: int) -> Iterator[bytes]:
    with file:
        file.seek(start)
        while length > 0:
            piece = file.read(min(CHUNK_BYTES, length))
            if not piece:
                raise StorageError(f"{file.name} is shorter than its manifest says.")
            length -= len(piece)
            yield piece


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
