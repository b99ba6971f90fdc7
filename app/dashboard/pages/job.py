"""One job: its tabs, and what can be done to it."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy.orm import Session

from app.core.serving import build_serve_command
from app.dashboard.access import Form, Reader, ServiceDep, Writer
from app.dashboard.curves import error_chart, speed_charts
from app.dashboard.rendering import redirect, render
from app.dashboard.results import Results
from app.services import jobs
from app.services.events import notable_events, read_log

router = APIRouter(prefix="/jobs/{job_id}")

LogCursor = Annotated[int, Query(alias="log_after", ge=0, lt=2**53)]

_LOG_CHARACTERS = 200_000


@router.get("")
def show_overview(_: Reader, request: Request, service: ServiceDep, job_id: str, after: LogCursor = 0) -> Response:
    with service.db.read() as session:
        build = Results(jobs.show_job(session, job_id))
        job = build.job
        warnings = [event for event in notable_events(session, job_id) if event.type == "warning"]
        log = None if job.status == "succeeded" else _log(session, job_id, after)
        model = job.spec.publish.repo if job.spec.publish and build.publication else "."
        command = build_serve_command(job.spec, job.plan, model) if job.serve_command else None
        charts = {"error_chart": error_chart([build]), "speed_charts": speed_charts([build])}
        return _tab(request, "overview", build, warnings=warnings, log=log, command=command, **charts)


@router.get("/card")
def show_card(_: Reader, request: Request, service: ServiceDep, job_id: str) -> Response:
    with service.db.read() as session:
        return _tab(request, "card", Results(jobs.show_job(session, job_id)), card=jobs.find_job(session, job_id).card)


@router.get("/files")
def show_files(_: Reader, request: Request, service: ServiceDep, job_id: str) -> Response:
    with service.db.read() as session:
        return _tab(request, "files", Results(jobs.show_job(session, job_id)))


@router.get("/log")
def show_log(_: Reader, request: Request, service: ServiceDep, job_id: str, after: LogCursor = 0) -> Response:
    with service.db.read() as session:
        build = Results(jobs.show_job(session, job_id))
        return _tab(request, "log", build, log=_log(session, job_id, after), events=notable_events(session, job_id))


@router.get("/spec")
def show_spec(_: Reader, request: Request, service: ServiceDep, job_id: str) -> Response:
    with service.db.read() as session:
        return _tab(request, "spec", Results(jobs.show_job(session, job_id)))


@router.post("/cancel")
def cancel_job(_: Writer, _form: Form, service: ServiceDep, job_id: str) -> Response:
    with service.db.write() as session:
        jobs.cancel_job(session, job_id)
    return redirect(f"/jobs/{job_id}")


@router.post("/retry")
def retry_job(key: Writer, _form: Form, service: ServiceDep, job_id: str) -> Response:
    return redirect(f"/jobs/{jobs.retry_job(service, job_id, key_id=key.id)}")


def _tab(request: Request, tab: str, build: Results, **values: Any) -> Response:
    return render(request, f"job/{tab}.html", tab=tab, build=build, job=build.job, **values)


def _log(session: Session, job_id: str, after: int) -> dict[str, Any]:
    text, cursor = read_log(session, job_id, after)
    cut = "[... the download has the earlier lines ...]\n" if len(text) > _LOG_CHARACTERS else ""
    return {"text": cut + text[-_LOG_CHARACTERS:], "cursor": cursor}
