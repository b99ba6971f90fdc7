"""Downloads for a browser, which has a cookie and no key."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from urllib.parse import quote

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from app.dashboard.access import Reader, ServiceDep
from app.services import artifacts, jobs
from app.services.events import read_log

router = APIRouter()


@router.get("/artifacts/{artifact_id}/archive")
def download_archive(_: Reader, service: ServiceDep, artifact_id: str) -> Response:
    download = artifacts.open_download(service, artifact_id)
    return _attachment(f"{artifact_id}.tar", download.archive(), download.archive_size)


@router.get("/artifacts/{artifact_id}/files/{path:path}")
def download_file(_: Reader, service: ServiceDep, artifact_id: str, path: str) -> Response:
    download = artifacts.open_download(service, artifact_id)
    entry = download.entry(path)
    return _attachment(PurePosixPath(path).name, download.read(entry, 0, entry.size), entry.size)


@router.get("/jobs/{job_id}/log.txt")
def download_log(_: Reader, service: ServiceDep, job_id: str) -> Response:
    with service.db.read() as session:
        log = read_log(session, jobs.find_job(session, job_id).id)[0].encode()
    return _attachment(f"{job_id}.log", iter([log]), len(log))


def _attachment(name: str, content: Iterator[bytes], size: int) -> Response:
    """A model's own files must never be shown as a page of this site."""
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}",
        "Content-Length": str(size),
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(content, headers=headers, media_type="application/octet-stream")
