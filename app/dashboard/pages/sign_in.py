"""Signing in with a key, and out."""

import secrets
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from app.dashboard.access import (
    CSRF_FIELD,
    SESSION_COOKIE,
    Fields,
    Form,
    ServiceDep,
    check_csrf,
    csrf_token,
    limit_rate,
    read_fields,
)
from app.dashboard.rendering import ROOT, redirect, render
from app.services.keys import authenticate
from app.services.sessions import SESSION_LIFETIME, close_session, open_session

router = APIRouter()

# Ties the form to this browser before it has a session, so that no other site can sign it in.
_VISITOR_COOKIE = "quantkiln_visitor"


@router.get("/sign-in")
def show_sign_in(request: Request, wanted: Annotated[str, Query(alias="next")] = "/jobs") -> Response:
    return _page(request, wanted, refused=False)


@router.post("/sign-in")
def sign_in(request: Request, service: ServiceDep, form: Annotated[Fields, Depends(read_fields)]) -> Response:
    check_csrf(request.cookies.get(_VISITOR_COOKIE), form.get(CSRF_FIELD))
    wanted = form.get("next", "")
    with service.db.read() as session:
        key = authenticate(session, form.get("key", "").strip())
    limit_rate(request, service, key)
    if key is None:
        return _page(request, wanted, refused=True)
    with service.db.write() as session:
        close_session(session, request.cookies.get(SESSION_COOKIE, ""))
        token = open_session(session, key)
    response = redirect(wanted if wanted.startswith("/") else "/jobs")  # Always beneath the dashboard's own path.
    return _with_cookie(request, response, SESSION_COOKIE, token)


@router.post("/sign-out")
def sign_out(request: Request, service: ServiceDep, _: Form) -> Response:
    with service.db.write() as session:
        close_session(session, request.cookies[SESSION_COOKIE])
    response = redirect("/sign-in")
    response.delete_cookie(SESSION_COOKIE, ROOT)
    return response


def _page(request: Request, wanted: str, refused: bool) -> Response:
    visitor = request.cookies.get(_VISITOR_COOKIE) or secrets.token_urlsafe(32)
    values = {"csrf": csrf_token(visitor), "wanted": wanted, "refused": refused}
    page = render(request, "sign_in.html", status=403 if refused else 200, **values)
    return _with_cookie(request, page, _VISITOR_COOKIE, visitor)


def _with_cookie(request: Request, response: Response, name: str, value: str) -> Response:
    # A browser's Origin tells of TLS even behind a proxy whose forwarded headers are not trusted.
    secure = request.url.scheme == "https" or request.headers.get("Origin", "").startswith("https:")
    seconds = int(SESSION_LIFETIME.total_seconds())
    response.set_cookie(name, value, seconds, path=ROOT, secure=secure, httponly=True, samesite="lax")
    return response
