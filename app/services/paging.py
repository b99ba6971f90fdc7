"""Lists, a page at a time."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, Field
from sqlalchemy import Select
from sqlalchemy.orm import InstrumentedAttribute, Session

Item = TypeVar("Item")


class Page(BaseModel, Generic[Item]):
    data: list[Item]
    has_more: bool = Field(description="If so, ask again with `after` set to the last item's id.")


def page_of(session: Session, query: Select[Any], limit: int, view: Callable[[Any], Item]) -> Page[Item]:
    rows = session.scalars(query.limit(limit + 1)).all()
    return Page(data=[view(row) for row in rows[:limit]], has_more=len(rows) > limit)


def newest_first(query: Select[Any], key: InstrumentedAttribute[str], after: str | None) -> Select[Any]:
    return (query.where(key < after) if after else query).order_by(key.desc())
