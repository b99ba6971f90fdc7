"""A worker's folders: one for each attempt, and one for what an unfinished build can resume from."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from workers.runtime.locks import try_lock


@dataclass
class Held:
    folder: Path
    lock: int
    keep: bool = False


@contextmanager
def attempt_folder(scratch: Path, name: str) -> Iterator[Held]:
    """Removed on leaving, or by `sweep_scratch` after a crash."""
    # Hidden until it is locked, or a sweep could take it for a leftover.
    unlocked = scratch / f".{name}"
    unlocked.mkdir(parents=True)
    held = Held(scratch / name, os.open(unlocked, os.O_RDONLY))
    try:
        fcntl.flock(held.lock, fcntl.LOCK_EX)
        unlocked.rename(held.folder)
        yield held
    finally:
        _release(held)


@contextmanager
def resume_folder(scratch: Path, name: str) -> Iterator[Held | None]:
    """Kept until it is told otherwise, or is old. None while another attempt on this machine has it."""
    folder = scratch / "resume" / name
    folder.mkdir(parents=True, exist_ok=True)
    os.utime(folder)
    if (lock := try_lock(folder)) is None:
        yield None
        return
    held = Held(folder, lock, keep=True)
    try:
        yield held
    finally:
        held.keep &= any(path.is_file() for path in folder.rglob("*"))
        _release(held)


def sweep_scratch(scratch: Path, resume_days: float) -> None:
    """Remove what killed workers left, and the layers of builds that nobody has resumed."""
    for pattern, seconds in (("job_*", 0), ("resume/*", resume_days * 86_400)):
        for folder in scratch.glob(pattern):
            with suppress(FileNotFoundError):
                if folder.stat().st_mtime <= time.time() - seconds and (lock := try_lock(folder)) is not None:
                    _release(Held(folder, lock))


def free_disk(scratch: Path) -> int:
    """What a build left to resume from counts as free, or it could shut out its own next attempt."""
    scratch.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(scratch).free
    with suppress(FileNotFoundError):
        free += sum(path.stat().st_size for path in scratch.glob("resume/*/*/*"))
    return free


def _release(held: Held) -> None:
    if not held.keep:
        shutil.rmtree(held.folder, ignore_errors=True)
    os.close(held.lock)
