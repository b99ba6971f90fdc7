"""Locks on GPUs and on scratch folders. They are `flock`s, so they end with the last process that holds them."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from app.core.hardware import Gpu


class DeviceLocks:
    """The cards that one worker holds. Every worker on a machine must use the same folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.descriptors: list[int] = []

    def take(self, gpus: Sequence[Gpu], count: int) -> list[Gpu] | None:
        """The first `count` free cards, or none at all."""
        self.release()
        with suppress(FileExistsError):
            self._folder.mkdir(parents=True)
            self._folder.chmod(0o1777)
        taken = []
        for gpu in gpus:
            path = self._folder / gpu.uuid.replace("/", "-")
            path.mkdir(exist_ok=True)  # A folder, since /tmp does not let one user open another's file for creation.
            if (descriptor := _try_lock(path)) is not None:
                self.descriptors.append(descriptor)
                taken.append(gpu)
                if len(taken) == count:
                    return taken
        self.release()
        return None

    def release(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


@contextmanager
def attempt_folder(scratch: Path, name: str) -> Iterator[tuple[Path, int]]:
    """A new folder and its lock. The folder is removed on leaving, or by `sweep_scratch` after a crash."""
    # Hidden until it is locked, or a sweep could take it for a leftover.
    unlocked, folder = scratch / f".{name}", scratch / name
    unlocked.mkdir(parents=True)
    descriptor = os.open(unlocked, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        unlocked.rename(folder)
        yield folder, descriptor
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


def sweep_scratch(scratch: Path) -> None:
    """Remove what killed workers left."""
    for folder in scratch.glob("job_*"):
        with suppress(FileNotFoundError):
            if (descriptor := _try_lock(folder)) is not None:
                shutil.rmtree(folder, ignore_errors=True)
                os.close(descriptor)


def _try_lock(folder: Path) -> int | None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor
