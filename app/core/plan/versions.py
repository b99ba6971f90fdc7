"""Comparing the versions of other programs."""

from collections.abc import Sequence

from packaging.version import InvalidVersion, Version

from app.core.hardware import Stage, WorkerFacts


def is_older(version: str, other: str) -> bool:
    """By release numbers alone, so that 0.26.0rc1+cpu counts as 0.26. What cannot be read is not older."""
    try:
        return Version(Version(version).base_version) < Version(Version(other).base_version)
    except InvalidVersion:
        return False


def oldest_version(workers: Sequence[WorkerFacts], pool: Stage, package: str) -> str | None:
    oldest = None
    for worker in workers:
        version = worker.versions.get(package) if worker.pool is pool else None
        if version and (oldest is None or is_older(version, oldest)):
            oldest = version
    return oldest
