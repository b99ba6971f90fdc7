"""Templates, and the headers that every page carries."""

import hashlib
from pathlib import Path
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from app import __version__
from app.core.proof.evaluation import SUITE_TITLES
from app.core.states import Role
from app.dashboard.formats import FILTERS

ROOT = "/dashboard"
STATIC_FOLDER = Path(__file__).with_name("static")

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# A file's address changes with its content, so that no browser keeps an old one after an upgrade.
_STATIC = {
    path.name: f"{ROOT}/static/{path.name}?v={hashlib.sha256(path.read_bytes()).hexdigest()[:8]}"
    for path in STATIC_FOLDER.iterdir()
}

_templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(FILTERS)
_templates.globals.update(root=ROOT, static=_STATIC, version=__version__, suite_titles=SUITE_TITLES)


def render(request: Request, template: str, *, status: int = 200, **values: Any) -> HTMLResponse:
    key = getattr(request.state, "key", None)
    common = {
        "key": key,
        "csrf": getattr(request.state, "csrf", ""),
        "can_write": bool(key and key.role.includes(Role.WRITE)),
        "is_admin": bool(key and key.role.includes(Role.ADMIN)),
        "origin": f"{request.url.scheme}://{request.url.netloc}",
    }
    page = _templates.get_template(template).render(common | values)
    return HTMLResponse(page.encode(errors="replace"), status, _HEADERS)


def redirect(path: str) -> RedirectResponse:
    return RedirectResponse(ROOT + path, 303)
