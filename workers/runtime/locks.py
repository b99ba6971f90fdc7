"""Locks on GPUs. They are `flock`s, so they end with the last process that holds them."""

import fcntl
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from app.core.hardware import Gpu


class DeviceLocks:
    """The GPUs that one worker holds. Every worker on a machine must use the same folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.descriptors: list[int] = []

    def take(self, gpus: Sequence[Gpu], count: int) -> list[Gpu] | None:
        """The first `count` free GPUs, or none at all."""
        self.release()
        with suppress(FileExistsError):
            self._folder.mkdir(parents=True)
            self._folder.chmod(0o1777)
        taken = []
        for gpu in gpus:
            path = self._folder / gpu.uuid.replace("/", "-")
            path.mkdir(exist_ok=True)  # A folder, since /tmp does not let one user open another's file for creation.
            if (descriptor := try_lock(path)) is not None:
                self.descriptors.append(descriptor)
                taken.append(gpu)
                if len(taken) == count:
                    return taken
        self.release()
        return None

    def release(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


def try_lock(folder: Path) -> int | None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor
