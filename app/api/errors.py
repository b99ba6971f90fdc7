"""Every error as an RFC 9457 problem document."""

import errno
import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from sqlalchemy.exc import SQLAlchemyError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from app.core.errors import InvalidSpecError, Problem, QuantkilnError
from app.core.hub_errors import HUB_UNAVAILABLE
from app.db.engine import is_outage
from app.services.errors import ConflictError, NotFoundError, TooLargeError
from app.services.rates import RateLimitedError
from app.storage import MissingFileError, StorageError

PROBLEM_TYPE = "application/problem+json"

_STATUSES = {NotFoundError: 404, ConflictError: 409, MissingFileError: 410, TooLargeError: 413, StorageError: 503}
_RETRY_SOON = {"Retry-After": "5"}

log = logging.getLogger(__name__)


class ProblemDocument(BaseModel):
    type: str = "about:blank"
    title: str = Field(examples=["Not Found"])
    status: int = Field(examples=[404])
    code: str = Field(description="Stable name of the kind of error.", examples=["job_not_found"])
    detail: str = Field(description="What is wrong.", examples=["There is no job job_1."])
    hint: str = Field(description="What to do about it.", examples=["Check the id."])
    problems: list[Problem] | None = Field(default=None, description="On 422: every problem with the request.")


class HttpError(QuantkilnError):
    """A refusal that only HTTP knows of."""

    def __init__(
        self, status: int, code: str, message: str, hint: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(code, message, hint)
        self.status, self.headers = status, headers


def problem_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Describe these statuses for a route's `responses`."""
    content = {PROBLEM_TYPE: {"schema": {"$ref": f"#/components/schemas/{ProblemDocument.__name__}"}}}
    return {status: {"description": HTTPStatus(status).phrase, "content": content} for status in statuses}


def problem_response(
    status: int, problem: Problem, headers: Mapping[str, str] | None = None, problems: Sequence[Problem] = ()
) -> JSONResponse:
    document = ProblemDocument(
        title=HTTPStatus(status).phrase,
        status=status,
        code=problem.code,
        detail=problem.message + (f" ({len(problems) - 1} more in `problems`.)" if len(problems) > 1 else ""),
        hint=problem.hint,
        problems=list(problems) or None,
    )
    body = document.model_dump(exclude=set() if problems else {"problems"})
    return JSONResponse(body, status, headers, PROBLEM_TYPE)


def install_error_handlers(app: FastAPI) -> None:
    app.exception_handler(QuantkilnError)(_refused)
    app.exception_handler(RequestValidationError)(_invalid_parameters)
    app.exception_handler(HTTPException)(_no_such_route)
    app.exception_handler(ClientDisconnect)(_disconnected)
    app.exception_handler(SQLAlchemyError)(_database_unavailable)
    app.exception_handler(Exception)(_crashed)


def _refused(_request: Request, error: QuantkilnError) -> JSONResponse:
    if isinstance(error, HttpError):
        return problem_response(error.status, error.problem, error.headers)
    if isinstance(error, RateLimitedError):
        return problem_response(429, error.problem, error.headers)
    if status := _STATUSES.get(type(error)):
        return problem_response(status, error.problem, _RETRY_SOON if status == 503 else None)
    if all(problem.code == HUB_UNAVAILABLE for problem in error.problems):  # The same request may work later.
        return problem_response(503, error.problem, _RETRY_SOON, error.problems)
    code = "invalid_spec" if isinstance(error, InvalidSpecError) else error.problem.code
    return problem_response(422, error.problem.model_copy(update={"code": code}), problems=error.problems)


def _invalid_parameters(_request: Request, error: RequestValidationError) -> JSONResponse:
    problems = []
    for item in error.errors():
        field = ".".join(map(str, item["loc"][1:] or item["loc"])).encode(errors="replace").decode()[:200]
        kind = {"missing": "missing_field", "extra_forbidden": "unknown_field"}.get(item["type"], "invalid_value")
        message = f"`{field}` is required." if item["type"] == "missing" else f"`{field}` is not valid."
        hint = item["msg"].removeprefix("Value error, ").rstrip(".") + "."
        problems.append(Problem(code=kind, message=message, hint=hint, field=field))
    return problem_response(422, problems[0].model_copy(update={"code": "invalid_request"}), problems=problems)


def _no_such_route(_request: Request, error: HTTPException) -> JSONResponse:
    code = HTTPStatus(error.status_code).name.lower()
    problem = Problem(code=code, message=f"{error.detail}.", hint="/openapi.json describes every route.")
    return problem_response(error.status_code, problem, error.headers)


def _disconnected(_request: Request, _error: ClientDisconnect) -> JSONResponse:
    return problem_response(400, Problem(code="incomplete_body", message="The body broke off.", hint="Send it again."))


def _database_unavailable(_request: Request, error: Exception) -> JSONResponse:
    if not is_outage(error):
        raise error
    log.warning("The database failed a request: %s", error)
    problem = Problem(code="database_unavailable", message="The database did not answer.", hint="Try again shortly.")
    return problem_response(503, problem, _RETRY_SOON)


def _crashed(_request: Request, error: Exception) -> JSONResponse:
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        hint = "Free space under QUANTKILN_HOME."
        return problem_response(507, Problem(code="disk_full", message="The server's disk is full.", hint=hint))
    hint = "The server's log has the traceback."
    return problem_response(500, Problem(code="internal_error", message="The server met an error.", hint=hint))
