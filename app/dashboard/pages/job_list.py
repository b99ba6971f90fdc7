"""The list of jobs."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from app.core.states import JobStatus
from app.dashboard.access import Reader, ServiceDep
from app.dashboard.rendering import redirect, render
from app.dashboard.results import Results
from app.services import jobs

router = APIRouter()

PAGE_SIZE = 25


@router.get("/")
def show_home() -> Response:
    return redirect("/jobs")


@router.get("/jobs")
def list_jobs(
    _: Reader,
    request: Request,
    service: ServiceDep,
    status: JobStatus | None = None,
    q: Annotated[str, Query(max_length=200)] = "",
    after: str | None = None,
) -> Response:
    with service.db.read() as session:
        page = jobs.list_jobs(session, status=status, search=q, after=after, limit=PAGE_SIZE)
    builds, statuses = [Results(job) for job in page.data], list(JobStatus)
    return render(request, "jobs.html", builds=builds, page=page, after=after, q=q, chosen=status, statuses=statuses)
