"""Local files that a job names. Others can write to them while it runs."""

import shutil
from pathlib import Path

from app.core.errors import QuantkilnError
from app.core.manifest import sha256_of
from app.core.paths import open_real
from app.core.protocol import Workspace
from app.services.planning import DATASET_FIELD

MODEL_CHANGED = "model_changed"


def copy_dataset(path: Path, workspace: Workspace, sha256: str | None) -> Path:
    """Steps read a copy, and the copy is what is checked."""
    copy = workspace.root / "dataset" / path.name
    copy.parent.mkdir()
    try:
        original = open_real(path.resolve())
    except OSError as error:
        hint = "Mount it at the same path on the workers, or upload it."
        message = f"This worker cannot read {path}: {error.strerror}."
        raise QuantkilnError("dataset_not_found", message, hint, DATASET_FIELD) from None
    with original, copy.open("wb") as file:
        shutil.copyfileobj(original, file)
    if sha256_of(copy) != sha256:
        message = f"{path} changed after the job was planned."
        raise QuantkilnError("dataset_changed", message, "Submit it again.", DATASET_FIELD)
    return copy


class WeightWatch:
    """Weights are too large to copy, so the fetch step links to their real paths. This sees when one is replaced."""

    def __init__(self, workspace: Workspace) -> None:
        self._folders = {"model": workspace.source, "wrapper_from": workspace.wrapper}
        self._last_seen: dict[Path, tuple[tuple[int, ...], int, int]] = {}

    def check(self) -> None:
        for field, folder in self._folders.items():
            links = () if folder.is_symlink() else folder.rglob("*")  # A Hub model is one link, into the cache.
            for weights in (link.readlink() for link in links if link.is_symlink()):
                if not self._is_unchanged(weights):
                    message = f"{weights} changed while the job was reading it."
                    raise QuantkilnError(MODEL_CHANGED, message, "Submit it again once the model is at rest.", field)

    def _is_unchanged(self, path: Path) -> bool:
        try:
            if path.resolve() != path:
                return False
            file, folder = path.stat(), path.parent.stat()
        except (OSError, RuntimeError):
            return False
        now = (file.st_ino, file.st_size, file.st_mtime_ns), file.st_ctime_ns, folder.st_mtime_ns
        before, self._last_seen[path] = self._last_seen.get(path, now), now
        # A file that was moved away and back shows in both times. A chmod, or a new neighbour, shows in only one.
        return now[0] == before[0] and (now[1] == before[1] or now[2] == before[2])
