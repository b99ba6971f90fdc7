"""Reading and deleting artifacts."""

import tarfile
from collections.abc import Iterator
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.core.manifest import CARD_FILE, ManifestEntry
from app.db.models import Artifact, Checkpoint
from app.services.context import Service
from app.services.errors import ConflictError, NotFoundError
from app.services.events import add_event
from app.services.garbage import CHECKPOINTS, discard
from app.services.transitions import lock_job
from app.storage import Store

_TAR_END = bytes(2 * tarfile.BLOCKSIZE)


def find_artifact(session: Session, artifact_id: str) -> Artifact:
    artifact = session.get(Artifact, artifact_id)
    if artifact is None:
        raise NotFoundError("artifact", artifact_id, "It may have been deleted. A job names its own in `artifact.id`.")
    return artifact


def manifest_of(artifact: Artifact) -> list[ManifestEntry]:
    entries = [*artifact.checkpoint.files, *([artifact.card_file] if artifact.card_file else [])]
    by_path = {entry["path"]: ManifestEntry(**entry) for entry in entries}
    return [by_path[path] for path in sorted(by_path)]


def delete_artifact(session: Session, artifact_id: str, how: str = "was deleted") -> None:
    job = lock_job(session, find_artifact(session, artifact_id).job_id)
    session.expire_all()  # Someone else may have got there before the lock was ours.
    checkpoint_id = find_artifact(session, artifact_id).checkpoint_id
    if not job.status.is_final:
        raise ConflictError("artifact_in_use", f"{job.id} is still checking it.", "Wait for the job, or cancel it.")
    checkpoint = session.get_one(Checkpoint, checkpoint_id, with_for_update=True)
    job.artifact = None
    add_event(session, job, "artifact.deleted", f"{artifact_id} {how}.")
    if not session.scalar(select(Artifact.id).where(Artifact.checkpoint_id == checkpoint_id).limit(1)):
        session.delete(checkpoint)
        discard(session, f"{CHECKPOINTS}/{checkpoint_id}")


@dataclass(frozen=True)
class Download:
    """An artifact's bytes. It holds no database connection, however long the transfer takes."""

    store: Store
    checkpoint_id: str
    files: list[ManifestEntry]
    card: bytes | None
    modified: int

    def entry(self, path: str) -> ManifestEntry:
        """Only names in the manifest are ever opened, so no path can lead elsewhere."""
        for entry in self.files:
            if entry.path == path:
                return entry
        raise NotFoundError("file", path, "The artifact's `files` lists them all.")

    def read(self, entry: ManifestEntry, start: int, length: int) -> Iterator[bytes]:
        if entry.path == CARD_FILE and self.card is not None:
            return iter([self.card[start : start + length]])
        return self.store.stream(f"{CHECKPOINTS}/{self.checkpoint_id}/files/{entry.path}", start, length)

    def archive(self) -> Iterator[bytes]:
        """An uncompressed tar: packed weights do not shrink, and this way its length is known beforehand."""
        for entry in self.files:
            yield self._tar_header(entry)
            yield from self.read(entry, 0, entry.size)
            yield _padding(entry)
        yield _TAR_END

    @property
    def archive_size(self) -> int:
        return sum(len(self._tar_header(e)) + e.size + len(_padding(e)) for e in self.files) + len(_TAR_END)

    def _tar_header(self, entry: ManifestEntry) -> bytes:
        member = tarfile.TarInfo(entry.path)
        member.size, member.mtime = entry.size, self.modified
        return member.tobuf(tarfile.PAX_FORMAT)


def open_download(service: Service, artifact_id: str) -> Download:
    with service.db.read() as session:
        artifact = find_artifact(session, artifact_id)
        card = artifact.job.card.encode() if artifact.job.card else None
        modified = int(artifact.created_at.timestamp())
        return Download(service.store, artifact.checkpoint_id, manifest_of(artifact), card, modified)


def _padding(entry: ManifestEntry) -> bytes:
    return bytes(-entry.size % tarfile.BLOCKSIZE)
