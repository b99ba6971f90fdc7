"""Artifacts."""

import re
from typing import Annotated, Any

from fastapi import APIRouter, Header
from fastapi.responses import PlainTextResponse, StreamingResponse

from app.api.dependencies import Reader, ServiceDep, Writer
from app.api.errors import HttpError, problem_responses
from app.services import artifacts
from app.services.views import Artifact, artifact_view

router = APIRouter(prefix="/artifacts/{artifact_id}", tags=["artifacts"], responses=problem_responses(404))

_ONE_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})")
_OCTETS = "application/octet-stream"
_TAR = "application/x-tar"


def _binary(media_type: str, description: str) -> dict[str, Any]:
    return {"description": description, "content": {media_type: {"schema": {"type": "string", "format": "binary"}}}}


@router.get("")
def get_artifact(_: Reader, service: ServiceDep, artifact_id: str) -> Artifact:
    """The verdict, and each file's size and sha256."""
    with service.db.read() as session:
        return artifact_view(artifacts.find_artifact(session, artifact_id))


@router.delete("", status_code=204, responses=problem_responses(409))
def delete_artifact(_: Writer, service: ServiceDep, artifact_id: str) -> None:
    """The job and its reports stay. Other jobs that share the checkpoint keep it."""
    with service.db.write() as session:
        artifacts.delete_artifact(session, artifact_id)


@router.get("/manifest", response_class=PlainTextResponse)
def get_manifest(_: Reader, service: ServiceDep, artifact_id: str) -> str:
    """The digests, in the form that `sha256sum --check` reads."""
    return "".join(f"{entry.sha256}  {entry.path}\n" for entry in artifacts.open_download(service, artifact_id).files)


@router.get(
    "/files/{path:path}",
    response_class=StreamingResponse,
    responses={200: _binary(_OCTETS, "The file"), 206: _binary(_OCTETS, "The range"), **problem_responses(410, 416)},
)
def get_file(
    _: Reader,
    service: ServiceDep,
    artifact_id: str,
    path: str,
    wanted: Annotated[str, Header(alias="Range", examples=["bytes=1024-"])] = "",
    if_range: Annotated[str, Header()] = "",
) -> StreamingResponse:
    """One file, or one range of it. The ETag is its sha256."""
    download = artifacts.open_download(service, artifact_id)
    entry = download.entry(path)
    etag = f'"{entry.sha256}"'
    headers = {"ETag": etag, "Accept-Ranges": "bytes", "Content-Disposition": "attachment"}
    span = _parse_range(wanted, entry.size) if if_range in ("", etag) else None
    if span:
        headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{entry.size}"
    part = span or range(entry.size)
    headers |= {"Content-Length": str(len(part)), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(download.read(entry, part.start, len(part)), 206 if span else 200, headers, _OCTETS)


@router.get("/archive", response_class=StreamingResponse, responses={200: _binary(_TAR, "Every file")})
def get_archive(_: Reader, service: ServiceDep, artifact_id: str) -> StreamingResponse:
    """Every file, as an uncompressed tar."""
    download = artifacts.open_download(service, artifact_id)
    headers = {
        "Content-Length": str(download.archive_size),
        "Content-Disposition": f'attachment; filename="{artifact_id}.tar"',
    }
    return StreamingResponse(download.archive(), headers=headers, media_type=_TAR)


def _parse_range(header: str, size: int) -> range | None:
    """None for the whole file, which RFC 9110 allows as the answer to several ranges or a malformed one."""
    match = _ONE_RANGE.fullmatch(header.strip())
    if not match or not any(match.groups()):
        return None
    first, last = match.groups()
    if not first:
        span = range(max(size - int(last), 0), size)
    elif last and int(last) < int(first):
        return None
    else:
        span = range(int(first), min(int(last) + 1, size) if last else size)
    if not span:
        message, hint = f"The file has {size:,} bytes.", "Ask for a range inside it."
        raise HttpError(416, "range_not_satisfiable", message, hint, {"Content-Range": f"bytes */{size}"})
    return span
