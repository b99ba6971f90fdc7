"""Prometheus's scrape."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from app.api.errors import problem_responses
from app.api.rates import limit_address
from app.services.context import Service
from app.services.metrics import ServiceCollector

router = APIRouter(tags=["health"])


def make_registry(service: Service) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(ServiceCollector(service))
    ProcessCollector(registry=registry)
    return registry


@router.get("/metrics", response_class=PlainTextResponse, responses=problem_responses(429))
def get_metrics(_: Annotated[None, Depends(limit_address)], request: Request) -> Response:
    """Counts and timings in Prometheus's text format. They name no job, model or machine, and need no key."""
    return PlainTextResponse(generate_latest(request.app.state.registry), media_type="text/plain; version=0.0.4")
