"""Moving checkpoints and data sets between a workspace and the store, checked by sha256."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from app.core.errors import QuantkilnError
from app.core.manifest import ManifestEntry, sha256_of
from app.core.protocol import StepEvent, Workspace
from app.core.text import format_bytes
from app.services.datasets import dataset_key
from app.services.garbage import CHECKPOINTS
from app.services.leases import StoredFiles
from app.storage import StorageError, Store
from workers.runtime.reporter import Reporter

_TRIES = 4
_PARALLEL_FILES = 4


class Transfer:
    def __init__(self, store: Store, reporter: Reporter, check_wanted: Callable[[], None], pause: float) -> None:
        self._store, self._reporter, self._check_wanted, self._pause = store, reporter, check_wanted, pause
        self._lock = threading.Lock()
        self._count("", 0)

    def upload(self, checkpoint_id: str, workspace: Workspace) -> StoredFiles:
        folders = _folders(workspace)
        paths = {part: sorted(p for p in folder.rglob("*") if p.is_file()) for part, folder in folders.items()}
        if not paths["files"]:
            raise QuantkilnError("checkpoint_missing", "The steps left no checkpoint.", "See the job's log.")
        if link := next((p for folder in folders.values() for p in folder.rglob("*") if p.is_symlink()), None):
            message = f"A step left a link, {link.name}, and what it leads to is not for users to download."
            raise QuantkilnError("path_not_allowed", message, "See the job's log.")
        self._count("Storing", sum(path.stat().st_size for part in paths.values() for path in part))

        def put(part: str, path: Path) -> ManifestEntry:
            name = path.relative_to(folders[part]).as_posix()
            entry = ManifestEntry(path=name, size=path.stat().st_size, sha256=self._hash(path))
            self._persist(lambda: self._store.put(f"{CHECKPOINTS}/{checkpoint_id}/{part}/{name}", path, self._moved))
            return entry

        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            return StoredFiles(*(list(pool.map(put, [part] * len(files), files)) for part, files in paths.items()))

    def download(self, checkpoint_id: str, stored: StoredFiles, workspace: Workspace) -> None:
        folders = _folders(workspace)
        entries = [*(("files", entry) for entry in stored.files), *(("evidence", entry) for entry in stored.evidence)]
        self._count("Fetching", sum(entry.size for _, entry in entries))
        workspace.evidence.mkdir(exist_ok=True)

        def get(part: str, entry: ManifestEntry) -> None:
            key = f"{CHECKPOINTS}/{checkpoint_id}/{part}/{entry.path}"
            if not self._get_intact(key, folders[part] / entry.path, entry.sha256):
                message = f"{entry.path} does not match its sha256, in two downloads from the store."
                raise QuantkilnError(
                    "checkpoint_corrupted", message, "Check the store's disks. A retry builds it anew."
                )

        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            list(pool.map(lambda pair: get(*pair), entries))

    def download_dataset(self, dataset_id: str, path: Path, sha256: str | None) -> None:
        if not self._get_intact(dataset_key(dataset_id), path, sha256):
            raise QuantkilnError("dataset_corrupted", f"{dataset_id} does not match its sha256.", "Upload it again.")

    def _get_intact(self, key: str, path: Path, sha256: str | None) -> bool:
        for _ in range(2):
            self._persist(lambda: self._store.get(key, path, self._moved))
            if self._hash(path) == sha256:
                return True
            self._reporter.event(StepEvent(type="warning", message=f"{path.name} arrived damaged."))
        return False

    def _hash(self, path: Path) -> str:
        return sha256_of(path, lambda _: self._check_wanted())

    def _persist(self, move: Callable[[], None]) -> None:
        """Try again here first: another attempt would repeat the whole stage."""
        for failures in range(_TRIES - 1):
            try:
                return move()
            except StorageError as error:
                self._reporter.event(StepEvent(type="warning", message=f"{error} Trying again."))
                resume_at = time.monotonic() + self._pause * 2**failures
                while time.monotonic() < resume_at:
                    self._check_wanted()
                    time.sleep(0.1)
        return move()

    def _count(self, verb: str, total: int) -> None:
        self._verb, self._total, self._done = verb, total, 0
        self._began = self._told = time.monotonic()

    def _moved(self, count: int) -> None:
        self._check_wanted()
        with self._lock:
            self._done = min(self._done + count, self._total)
            now = time.monotonic()
            if self._done > 0 and now - self._told >= 2:
                self._told = now
                event = StepEvent(
                    type="progress",
                    message=f"{self._verb} {format_bytes(self._total)}",
                    done=self._done,
                    total=self._total,
                    seconds_left=round((now - self._began) / self._done * (self._total - self._done), 1),
                )
                self._reporter.event(event)


def _folders(workspace: Workspace) -> dict[str, Path]:
    return {"files": workspace.checkpoint, "evidence": workspace.evidence}
