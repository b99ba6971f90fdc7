"""Request bodies, read up to a limit."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool

from app.core.spec import Spec
from app.core.spec.files import MAX_SPEC_BYTES, decode_spec
from app.core.text import format_bytes
from app.services.errors import TooLargeError

_SPEC_SCHEMA = {"schema": {"$ref": "#/components/schemas/Spec"}}
SPEC_BODY: dict[str, Any] = {
    "requestBody": {"required": True, "description": "YAML is read too.", "content": {"application/json": _SPEC_SCHEMA}}
}
"""Describe the body for the `openapi_extra` of a route that takes a `SpecBody`."""

MAX_BODY_BYTES = 2**20


async def limited_stream(request: Request, limit: int, hint: str) -> AsyncIterator[bytes]:
    """Refuses on the declared length before reading a byte, and on the true length as soon as it is passed."""
    too_large = TooLargeError("body_too_large", f"The body is larger than {format_bytes(limit)}.", hint)
    declared = request.headers.get("Content-Length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    async for piece in request.stream():
        limit -= len(piece)
        if limit < 0:
            raise too_large
        yield piece


async def limited_body(request: Request, limit: int, hint: str) -> bytes:
    return b"".join([piece async for piece in limited_stream(request, limit, hint)])


async def _spec(request: Request) -> Spec:
    """JSON or YAML, whatever the Content-Type says: curl calls every body a form."""
    raw = await limited_body(request, MAX_SPEC_BYTES, "Calibration text belongs in a data set, not in the spec.")
    return await run_in_threadpool(decode_spec, raw)


SpecBody = Annotated[Spec, Depends(_spec)]
