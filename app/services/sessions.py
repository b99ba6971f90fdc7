"""Browser sessions. Each stands for a key, holds nothing of it, and ends when the key is revoked."""

import hashlib
import secrets
from datetime import timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from app.db.base import utcnow
from app.db.models import ApiKey
from app.db.sessions import BrowserSession

SESSION_LIFETIME = timedelta(days=7)


def open_session(session: Session, key: ApiKey) -> str:
    """The token for the cookie."""
    session.execute(delete(BrowserSession).where(BrowserSession.expires_at < utcnow()))
    token = secrets.token_urlsafe(32)
    session.add(BrowserSession(digest=_digest(token), key_id=key.id, expires_at=utcnow() + SESSION_LIFETIME))
    return token


def key_of_session(session: Session, token: str) -> ApiKey | None:
    current = (BrowserSession.digest == _digest(token)) & (BrowserSession.expires_at > utcnow())
    return session.scalar(select(ApiKey).join(BrowserSession).where(current, ApiKey.revoked_at.is_(None)))


def close_session(session: Session, token: str) -> None:
    session.execute(delete(BrowserSession).where(BrowserSession.digest == _digest(token)))


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
