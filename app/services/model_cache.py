"""The Hub cache, which the machine's users may share. Only what a worker was seen to download is ever deleted.

Each snapshot that a job uses has a record beside the cache's own locks. It lists the files that appeared during a
fetch, its time is that of the last use, and a job holds a shared lock on it.
"""

import fcntl
import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from app.core.model.located import ModelRef

_SUFFIX = ".quantkiln"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshot:
    cache: Path
    repository: str  # The cache spells it as `models--OWNER--NAME`.
    commit: str

    @property
    def name(self) -> str:
        return f"{self.repository.removeprefix('models--').replace('--', '/')}@{self.commit}"

    @property
    def folder(self) -> Path:
        return self.cache / self.repository / "snapshots" / self.commit

    @property
    def record(self) -> Path:
        return self.cache / ".locks" / self.repository / f"{self.commit}{_SUFFIX}"

    def files(self) -> set[str]:
        """With their times, so that a file which someone deleted and downloaded again is theirs."""
        paths = (path for path in self.folder.rglob("*") if not path.is_dir())
        return {json.dumps([path.relative_to(self.folder).as_posix(), path.lstat().st_mtime_ns]) for path in paths}

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())

    def is_ours(self) -> bool:
        # Workers download by commit. A branch or tag that points here was asked for by someone else.
        refs = (path.read_text().strip() for path in (self.cache / self.repository).glob("refs/**/*") if path.is_file())
        files = self.files()
        return bool(files) and files <= set(self.record.read_text().splitlines()) and self.commit not in refs


def hub_cache() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE)


def snapshots_of(models: Sequence[ModelRef | None]) -> list[Snapshot]:
    return [Snapshot(hub_cache(), f"models--{m.id.replace('/', '--')}", m.commit) for m in models if m and m.commit]


@contextmanager
def in_use(snapshot: Snapshot) -> Iterator[None]:
    try:
        snapshot.record.parent.mkdir(parents=True, exist_ok=True)
        record = snapshot.record.open("a")
    except OSError:  # A read-only cache, from which nothing can be deleted either.
        yield
        return
    with record:
        fcntl.flock(record, fcntl.LOCK_SH)
        try:
            os.utime(record.fileno())
            yield
        finally:
            os.utime(record.fileno())


@contextmanager
def downloading(snapshots: Sequence[Snapshot]) -> Iterator[None]:
    before = {snapshot: snapshot.files() for snapshot in snapshots}
    try:
        yield
    finally:
        for snapshot, known in before.items():
            with suppress(OSError), snapshot.record.open("a") as record:  # What goes unrecorded is merely kept.
                record.write("".join(f"{file}\n" for file in snapshot.files() - known))


def prune_models(cache: Path, days: float, most_bytes: int | None, *, dry_run: bool = False) -> dict[str, int]:
    """Delete what is old, then the least recently used until the rest fits. Returns their sizes by name."""
    recorded = (Snapshot(cache, path.parent.name, path.stem) for path in cache.glob(f".locks/*/*{_SUFFIX}"))
    ours = sorted(filter(Snapshot.is_ours, recorded), key=lambda snapshot: snapshot.record.stat().st_mtime)
    total, deleted = sum(snapshot.size() for snapshot in ours), {}
    for snapshot in ours:
        with suppress(BlockingIOError), snapshot.record.open("a") as record:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_old = snapshot.record.stat().st_mtime < time.time() - days * 86_400
            if (is_old or (most_bytes is not None and total > most_bytes)) and snapshot.is_ours():
                size = snapshot.size()
                if dry_run or _delete(snapshot):
                    deleted[snapshot.name], total = size, total - size
    return deleted


def _delete(snapshot: Snapshot) -> bool:
    """The library keeps the blobs that other snapshots share."""
    from huggingface_hub import scan_cache_dir

    found = scan_cache_dir(snapshot.cache)
    # A copy of a repository has the same commits.
    own = frozenset(repo for repo in found.repos if repo.repo_path.name == snapshot.repository)
    replace(found, repos=own).delete_revisions(snapshot.commit).execute()
    if snapshot.folder.exists():
        log.warning("Could not delete %s from the Hub cache", snapshot.name)
        return False
    snapshot.record.write_text("")
    log.info("Deleted %s from the Hub cache", snapshot.name)
    return True
