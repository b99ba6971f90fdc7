"""Jobs."""

from typing import Annotated

from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import PlainTextResponse

from app.api.bodies import SPEC_BODY, SpecBody
from app.api.dependencies import After, Cursor, Limit, Reader, ServiceDep, Writer
from app.api.errors import problem_responses
from app.core.states import JobStatus
from app.services import jobs
from app.services.context import Service
from app.services.errors import NotFoundError
from app.services.events import read_log
from app.services.paging import Page
from app.services.views import Event, Job

router = APIRouter(prefix="/jobs", tags=["jobs"])

LOG_CURSOR_HEADER = "Quantkiln-Log-Cursor"


class MarkdownResponse(Response):
    media_type = "text/markdown"


@router.post("", status_code=201, openapi_extra=SPEC_BODY, responses=problem_responses(409, 413))
def create_job(
    key: Writer,
    service: ServiceDep,
    spec: SpecBody,
    response: Response,
    idempotency_key: Annotated[
        str | None, Header(min_length=1, max_length=255, description="The same key and spec give the same job.")
    ] = None,
) -> Job:
    """Plan a spec and queue it. A spec with problems gets 422 with all of them, and nothing is stored."""
    submission = jobs.submit_spec(service, spec, key_id=key.id, idempotency_key=idempotency_key)
    if submission.replayed:
        response.headers["Idempotent-Replayed"] = "true"
    return _created(service, submission.job_id, response)


@router.get("")
def list_jobs(
    _: Reader,
    service: ServiceDep,
    status: JobStatus | None = None,
    q: Annotated[str, Query(max_length=200, description="Words in the id, model, method, backend or metadata.")] = "",
    after: After = None,
    limit: Limit = 20,
) -> Page[Job]:
    """Newest first."""
    with service.db.read() as session:
        return jobs.list_jobs(session, status=status, search=q, after=after, limit=limit)


@router.get("/{job_id}", responses=problem_responses(404))
def get_job(_: Reader, service: ServiceDep, job_id: str) -> Job:
    return _show(service, job_id)


@router.get("/{job_id}/events", responses=problem_responses(404))
def list_events(_: Reader, service: ServiceDep, job_id: str, after: Cursor = 0, limit: Limit = 100) -> Page[Event]:
    """Oldest first. To follow a job, ask again with `after` set to the last id seen."""
    with service.db.read() as session:
        return jobs.list_events(session, job_id, after=after, limit=limit)


@router.get("/{job_id}/logs", response_class=PlainTextResponse, responses=problem_responses(404))
def get_logs(_: Reader, service: ServiceDep, job_id: str, after: Cursor = 0) -> PlainTextResponse:
    """The output of every step. To get only what is new, pass the `Quantkiln-Log-Cursor` header as `after`."""
    with service.db.read() as session:
        text, cursor = read_log(session, jobs.find_job(session, job_id).id, after)
    return PlainTextResponse(text, headers={LOG_CURSOR_HEADER: str(cursor), "X-Content-Type-Options": "nosniff"})


@router.get("/{job_id}/card", response_class=MarkdownResponse, responses=problem_responses(404))
def get_card(_: Reader, service: ServiceDep, job_id: str) -> MarkdownResponse:
    """The model card, which is also the artifact's README.md."""
    with service.db.read() as session:
        card = jobs.find_job(session, job_id).card
    if card is None:
        raise NotFoundError("card", f"for {job_id}", "A card is written when a job ends with a checkpoint.")
    return MarkdownResponse(card, headers={"X-Content-Type-Options": "nosniff"})


@router.post("/{job_id}/cancel", responses=problem_responses(404, 409))
def cancel_job(_: Writer, service: ServiceDep, job_id: str) -> Job:
    """A waiting job ends at once, and a running one when its processes have. Either way it ends as `cancelled`."""
    with service.db.write() as session:
        jobs.cancel_job(session, job_id)
    return _show(service, job_id)


@router.post("/{job_id}/retry", status_code=201, responses=problem_responses(404, 409))
def retry_job(key: Writer, service: ServiceDep, job_id: str, response: Response) -> Job:
    """A new job with the same spec and commit. A checkpoint that passed its audit is verified again, not rebuilt."""
    return _created(service, jobs.retry_job(service, job_id, key_id=key.id), response)


def _created(service: Service, job_id: str, response: Response) -> Job:
    response.headers["Location"] = f"/v1/jobs/{job_id}"
    return _show(service, job_id)


def _show(service: Service, job_id: str) -> Job:
    with service.db.read() as session:
        return jobs.show_job(session, job_id)
