"""The states of jobs and of their attempts, and the roles of keys."""

from enum import StrEnum


class JobStatus(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self not in NEXT_STATUSES


NEXT_STATUSES = {
    # Straight to succeeded: it reused a checkpoint and asked for no check.
    JobStatus.QUEUED: {JobStatus.RUNNING, JobStatus.SUCCEEDED, JobStatus.CANCELLED},
    # Back to queued: its worker was lost or stopped.
    JobStatus.RUNNING: {JobStatus.QUEUED, JobStatus.SUCCEEDED, JobStatus.FAILED, JobStatus.CANCELLED},
}


class RunStatus(StrEnum):
    """The state of one attempt at a stage."""

    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    REUSED = "reused"
    LOST = "lost"  # Its worker vanished, or an outside system failed. Counts against the limit on attempts.
    RELEASED = "released"  # Its worker was asked to stop. Does not count.


class Verdict(StrEnum):
    """How far a checkpoint can be trusted."""

    PENDING = "pending"
    VERIFIED = "verified"
    NOT_VERIFIED = "not verified"
    FAILED = "failed"


class Role(StrEnum):
    """Each role includes those before it."""

    READ = "read"
    WRITE = "write"
    ADMIN = "admin"

    def includes(self, other: "Role") -> bool:
        roles = list(Role)
        return roles.index(self) >= roles.index(other)
