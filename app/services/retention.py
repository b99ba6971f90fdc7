"""What the API deletes once it is old. Workers look after their own scratch folders and Hub caches."""

import logging
import shutil
import time
from contextlib import suppress
from datetime import timedelta

from sqlalchemy import select

from app.db.base import utcnow
from app.db.models import Artifact, Checkpoint, Job
from app.services.artifacts import delete_artifact
from app.services.context import Service
from app.services.errors import NotFoundError

log = logging.getLogger(__name__)


def expire_artifacts(service: Service, *, dry_run: bool = False) -> dict[str, int]:
    """Delete the artifacts of jobs that ended too long ago. Returns their sizes by id."""
    days = service.settings.keep_artifacts_days
    if days is None:
        return {}
    old = select(Artifact.id, Checkpoint.size).join(Artifact.job).join(Artifact.checkpoint)
    with service.db.read() as session:
        rows = session.execute(old.where(Job.finished_at < utcnow() - timedelta(days=days)).order_by(Artifact.id))
        sizes = dict(rows.all())
    for artifact_id in () if dry_run else sizes:
        with suppress(NotFoundError), service.db.write() as session:  # Another process may be doing the same.
            delete_artifact(session, artifact_id, f"was deleted by retention, after {days:g} days")
            log.info("Deleted %s, which was older than %g days", artifact_id, days)
    return sizes


def remove_stale_uploads(service: Service) -> None:
    """What an API that was killed in the middle of an upload left."""
    settings = service.settings
    for folder in settings.home.glob("upload-*"):
        with suppress(FileNotFoundError):
            written = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
            if written < time.time() - settings.keep_scratch_days * 86_400:
                shutil.rmtree(folder)
