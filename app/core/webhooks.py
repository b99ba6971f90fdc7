"""The words of webhooks, in and out."""

import base64
import secrets
from enum import StrEnum
from pathlib import PurePosixPath

SECRET_PREFIX = "whsec_"

_DOCUMENT_SUFFIXES = (".md", ".rst", ".pdf", ".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")
_LEGAL_NAMES = ("licen", "notice", "copying")


class TriggerKind(StrEnum):
    HUGGINGFACE = "huggingface"
    GITHUB = "github"
    GENERIC = "generic"


class FiringStatus(StrEnum):
    """What came of an event."""

    PENDING = "pending"
    SUBMITTED = "submitted"
    IGNORED = "ignored"
    FAILED = "failed"


class DeliveryStatus(StrEnum):
    PENDING = "pending"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


class EventType(StrEnum):
    """What an endpoint can be told of."""

    JOB_QUEUED = "job.queued"
    JOB_RUNNING = "job.running"
    JOB_SUCCEEDED = "job.succeeded"
    JOB_FAILED = "job.failed"
    JOB_CANCELLED = "job.cancelled"
    FIRING_FAILED = "firing.failed"


def new_secret() -> str:
    """A secret in the form that Standard Webhooks' libraries take."""
    return SECRET_PREFIX + base64.b64encode(secrets.token_bytes(33)).decode()


def decode_secret(secret: str) -> bytes | None:
    """The key that those libraries derive from a secret, if it is base64."""
    text = secret.removeprefix(SECRET_PREFIX).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True) or None
    except ValueError:
        return None


def is_documentation(path: str) -> bool:
    """A licence is not: it must travel with the weights."""
    name = PurePosixPath(path).name.lower()
    return (name in ("readme", "readme.txt") or name.endswith(_DOCUMENT_SUFFIXES)) and not name.startswith(_LEGAL_NAMES)
