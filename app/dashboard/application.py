"""The dashboard as an application of its own, so that its errors are pages and its cookie never reaches the API."""

from http import HTTPStatus
from urllib.parse import urlencode

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from app.core.errors import Problem, QuantkilnError
from app.dashboard.access import ForbiddenError, SignedOutError
from app.dashboard.pages import (
    compare,
    datasets,
    deliveries,
    downloads,
    job,
    job_list,
    new_job,
    sign_in,
    triggers,
    workers,
)
from app.dashboard.rendering import ROOT, STATIC_FOLDER, redirect, render
from app.db.engine import is_outage
from app.services.context import Service
from app.services.errors import ConflictError, NotFoundError, TooLargeError
from app.services.rates import RateLimitedError
from app.storage import MissingFileError, StorageError

PAGES = (sign_in, job_list, new_job, job, downloads, compare, datasets, workers, triggers, deliveries)
_STATUSES = {
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    MissingFileError: 410,
    TooLargeError: 413,
    RateLimitedError: 429,
    StorageError: 503,
}
_BAD_ADDRESS = "Check the address, or start again from the list of jobs."


def mount_dashboard(app: FastAPI, service: Service) -> None:
    dashboard = FastAPI(openapi_url=None)
    dashboard.state.service = service
    for page in PAGES:
        dashboard.include_router(page.router)
    dashboard.mount("/static", StaticFiles(directory=STATIC_FOLDER))
    dashboard.exception_handler(SignedOutError)(_to_sign_in)
    for kind in (QuantkilnError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        dashboard.exception_handler(kind)(_error_page)
    app.add_route("/", _to_jobs, include_in_schema=False)
    app.mount(ROOT, dashboard)


def _to_jobs(_request: Request) -> RedirectResponse:
    return redirect("/jobs")


def _to_sign_in(request: Request, _error: SignedOutError) -> Response:
    wanted = request.url.path.removeprefix(ROOT) + (f"?{request.url.query}" if request.url.query else "")
    return redirect(f"/sign-in?{urlencode({'next': wanted})}" if request.method == "GET" else "/sign-in")


def _error_page(request: Request, error: Exception) -> Response:
    status, problems = _explain(error)
    return render(request, "error.html", status=status, title=HTTPStatus(status).phrase, problems=problems)


def _explain(error: Exception) -> tuple[int, list[Problem]]:
    if isinstance(error, QuantkilnError):
        return _STATUSES.get(type(error), 422), error.problems
    if isinstance(error, HTTPException):
        status, message, hint = error.status_code, "There is no such page.", _BAD_ADDRESS
    elif isinstance(error, RequestValidationError):
        status, message, hint = 422, f"`{error.errors()[0]['loc'][-1]}` in the address is not valid.", _BAD_ADDRESS
    elif isinstance(error, ClientDisconnect):
        status, message, hint = 400, "The request broke off.", "Send it again."
    elif is_outage(error):
        status, message, hint = 503, "The database did not answer.", "Reload the page in a moment."
    else:
        status, message, hint = 500, "The server met an error.", "The server's log has the traceback."
    return status, [Problem(code=HTTPStatus(status).name.lower(), message=message, hint=hint)]
