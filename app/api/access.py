"""A log line and a measurement for each request."""

import logging
import time

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_BUCKETS = (0.005, 0.025, 0.1, 0.5, 2.5, 10)

log = logging.getLogger(__name__)


class RequestMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.count = Counter("quantkiln_http_requests", "Requests answered.", ["route", "status"], registry=registry)
        self.seconds = Histogram(
            "quantkiln_http_request_seconds",
            "Time until a reply began.",
            ["route"],
            buckets=_BUCKETS,
            registry=registry,
        )


class AccessLog:
    def __init__(self, app: ASGIApp, metrics: RequestMetrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, answered = time.monotonic(), False

        async def send_and_record(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered = True
                self._record(scope, message["status"], time.monotonic() - began)
            await send(message)

        try:
            await self._app(scope, receive, send_and_record)
        except Exception:
            if not answered:
                self._record(scope, 500, time.monotonic() - began)
            raise

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # The route's name and not the path, so that no caller can add a series.
        route = getattr(scope.get("route"), "name", "other")
        self._metrics.count.labels(route, str(status)).inc()
        self._metrics.seconds.labels(route).observe(seconds)
        # Clients poll, and a flood that is being refused must not fill the disk instead.
        routine = status == 429 or (scope["method"] in ("GET", "HEAD") and status < 400)
        fields = {
            "method": scope["method"],
            "path": scope["path"][:200],
            "status": status,
            "seconds": round(seconds, 4),
            "client": (scope.get("client") or [None])[0],
            "key_id": scope.get("state", {}).get("key_id"),
            "job_id": scope.get("path_params", {}).get("job_id", "")[:64] or None,
        }
        level = logging.DEBUG if routine else logging.INFO
        log.log(level, "%s %r answered %s", fields["method"], fields["path"], status, extra=fields)
