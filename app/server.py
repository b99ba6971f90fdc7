"""The web application, put together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any

from fastapi import APIRouter, FastAPI

from app import __version__
from app.api import artifacts, datasets, health, jobs, metrics, plans, triggers, webhook_endpoints, workers
from app.api.access import AccessLog, RequestMetrics
from app.api.errors import install_error_handlers, problem_responses
from app.api.openapi import complete_document
from app.dashboard.application import mount_dashboard
from app.services.context import Service
from app.services.housekeeping import housekeeping


class Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return self._document

    @cached_property
    def _document(self) -> dict[str, Any]:
        return complete_document(super().openapi())


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    with housekeeping(app.state.service):
        yield


def create_app(service: Service) -> FastAPI:
    app = Application(
        title="Quantkiln",
        summary="A model and a spec in, a checkpoint proved to serve out.",
        version=__version__,
        lifespan=_lifespan,
        generate_unique_id_function=lambda route: route.name,
        docs_url=None,  # FastAPI's pages load their scripts from a CDN.
        redoc_url=None,
    )
    app.state.service = service
    app.state.registry = metrics.make_registry(service)
    app.add_middleware(AccessLog, metrics=RequestMetrics(app.state.registry))
    install_error_handlers(app)

    v1 = APIRouter(prefix="/v1", responses=problem_responses(401, 403, 422, 429, 503))
    v1.include_router(plans.router)
    v1.include_router(jobs.router)
    v1.include_router(artifacts.router)
    v1.include_router(datasets.router)
    v1.include_router(triggers.router)
    v1.include_router(webhook_endpoints.router)
    v1.include_router(workers.router)
    app.include_router(v1)
    app.include_router(health.router)
    app.include_router(metrics.router)
    mount_dashboard(app, service)
    return app
