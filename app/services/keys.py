"""API keys. A key is 256 random bits, so a plain hash protects it as well as a slow one would."""

import hashlib
import secrets

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.core.states import Role
from app.db.base import new_id, utcnow
from app.db.models import ApiKey
from app.services.errors import NotFoundError


def create_key(session: Session, role: Role, name: str = "") -> tuple[ApiKey, str]:
    """The row, and the key itself, which is not stored."""
    secret = f"qk_{secrets.token_hex(32)}"
    key = ApiKey(id=new_id("key"), name=name, role=role, digest=_digest(secret), last_four=secret[-4:])
    session.add(key)
    return key, secret


def authenticate(session: Session, secret: str) -> ApiKey | None:
    return session.scalar(select(ApiKey).where(ApiKey.digest == _digest(secret), ApiKey.revoked_at.is_(None)))


def list_keys(session: Session) -> list[ApiKey]:
    return list(session.scalars(select(ApiKey).order_by(ApiKey.id)))


def revoke_key(session: Session, id_or_secret: str) -> ApiKey:
    key = session.scalar(select(ApiKey).where((ApiKey.id == id_or_secret) | (ApiKey.digest == _digest(id_or_secret))))
    if key is None:
        name = f"ending in {id_or_secret[-4:]}" if id_or_secret.startswith("qk_") else id_or_secret
        raise NotFoundError("key", name, "`quantkiln keys list` shows the ids.")
    key.revoked_at = key.revoked_at or utcnow()
    return key


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
