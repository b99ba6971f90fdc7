"""The declarative base, and column types that behave alike on both databases."""

import enum
import secrets
import time
from datetime import UTC, datetime
from typing import Annotated, Any

from sqlalchemy import JSON, BigInteger, DateTime, Dialect, Enum, Integer, MetaData, Text, TypeDecorator
from sqlalchemy.orm import DeclarativeBase, mapped_column

Json = dict[str, Any]
# SQLite numbers rows by itself only for a key declared INTEGER, which has 64 bits there.
Serial = Annotated[int, mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)]


def new_id(prefix: str) -> str:
    """Ids sort by age, so that one index serves both look-up and paging."""
    return f"{prefix}_{time.time_ns() // 1000:013x}{secrets.token_hex(5)}"


def utcnow() -> datetime:
    return datetime.now(UTC)


class SafeText(TypeDecorator[str]):
    """PostgreSQL refuses NUL, and both drivers refuse lone surrogates. Logs and requests can hold either."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\0", "\ufffd").encode(errors="replace").decode()


class UtcDateTime(TypeDecorator[datetime]):
    """SQLite drops the time zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "ck": "ck_%(table_name)s_%(constraint_name)s",
        }
    )
    type_annotation_map = {
        str: SafeText,
        int: BigInteger,
        datetime: UtcDateTime,
        Json: JSON(none_as_null=True),
        list[Json]: JSON(none_as_null=True),
        list[str]: JSON(none_as_null=True),
        enum.Enum: Enum(enum.Enum, native_enum=False, length=32, values_callable=lambda kind: [m.value for m in kind]),
    }
    type_annotation_map[enum.StrEnum] = type_annotation_map[enum.Enum]
