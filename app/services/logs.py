"""The log of a server or a worker: text or JSON lines, and no secret in either."""

import json
import logging
import sys
import threading
from datetime import UTC, datetime

from app.core.redaction import redact
from app.services.secrets import known_secrets
from app.settings import Settings

_CHATTY = ("alembic", "celery", "kombu", "httpx", "httpx2", "httpcore", "uvicorn.error", "botocore", "boto3", "urllib3")
_FIELDS = ("job_id", "key_id", "method", "path", "status", "seconds", "client")
"""What a record's `extra` may add to a JSON line."""

log = logging.getLogger(__name__)


class TextFormatter(logging.Formatter):
    def __init__(self, secrets: list[str]) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")
        self._secrets = secrets

    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record), self._secrets)


class JsonFormatter(TextFormatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: getattr(record, name, None) for name in _FIELDS},
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        # Before encoding, since escapes would disguise a secret.
        hidden = {name: redact(v, self._secrets) if isinstance(v, str) else v for name, v in fields.items()}
        return json.dumps({name: value for name, value in hidden.items() if value is not None})


def configure_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    formatter = JsonFormatter if settings.log_format == "json" else TextFormatter
    handler.setFormatter(formatter(known_secrets(settings)))
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler])
    for chatty in _CHATTY:
        logging.getLogger(chatty).setLevel(max(logging.WARNING, logging.getLogger().level))
    # Python would print these by itself, unredacted and not as JSON.
    logging.captureWarnings(True)
    sys.excepthook = lambda *crash: log.critical("The process failed", exc_info=crash)
    threading.excepthook = lambda crash: log.critical("A thread failed", exc_info=crash.exc_value)
