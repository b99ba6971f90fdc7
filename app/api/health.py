"""Probes. They need no key."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from app import __version__
from app.api.dependencies import ServiceDep
from app.api.errors import HttpError, problem_responses
from app.services.health import check_parts

router = APIRouter(tags=["health"])


class Health(BaseModel):
    status: Literal["ok"]
    version: str


@router.get("/healthz")
async def get_health() -> Health:
    """The process is alive."""
    return Health(status="ok", version=__version__)


@router.get("/readyz", responses=problem_responses(503))
def get_readiness(service: ServiceDep) -> Health:
    """The database, the broker and the store all answer."""
    if down := [name for name, answers in check_parts(service).items() if not answers]:
        raise HttpError(503, "not_ready", f"Not answering: {', '.join(down)}.", "The server's log has the cause.")
    return Health(status="ok", version=__version__)
