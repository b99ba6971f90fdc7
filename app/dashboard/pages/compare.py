"""Builds side by side."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from app.core.errors import QuantkilnError
from app.dashboard import comparison
from app.dashboard.access import Reader, ServiceDep
from app.dashboard.curves import error_chart, letter_of, speed_charts
from app.dashboard.rendering import render
from app.dashboard.results import Results
from app.services import jobs

router = APIRouter()

MOST_BUILDS = 6  # One for each colour of the charts.


@router.get("/compare")
def compare_jobs(
    _: Reader, request: Request, service: ServiceDep, job: Annotated[list[str] | None, Query()] = None
) -> Response:
    ids = list(dict.fromkeys(job or []))
    if len(ids) > MOST_BUILDS:
        message = f"At most {MOST_BUILDS} builds fit side by side, and {len(ids)} were chosen."
        raise QuantkilnError("too_many_jobs", message, "Go back and choose fewer.")
    with service.db.read() as session:
        builds = [Results(jobs.show_job(session, job_id)) for job_id in ids]
        recent = [Results(other) for other in jobs.list_jobs(session, limit=30).data if other.id not in ids]
    return render(
        request,
        "compare.html",
        builds=builds,
        others=recent if len(ids) < MOST_BUILDS else [],
        letter_of=letter_of,
        sections=comparison.compare(builds),
        caveats=comparison.caveats(builds),
        charts=[chart for chart in (error_chart(builds), *speed_charts(builds)) if chart],
    )
