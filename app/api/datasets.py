"""Uploaded calibration data."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from sqlalchemy import select

from app.api.bodies import limited_stream
from app.api.dependencies import After, Limit, Reader, ServiceDep, Writer
from app.api.errors import problem_responses
from app.db import models
from app.services import datasets
from app.services.paging import Page, newest_first, page_of
from app.services.views import Dataset

router = APIRouter(prefix="/datasets", tags=["datasets"])

_RAW_BODY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}


@router.post("", status_code=201, openapi_extra={"requestBody": _RAW_BODY}, responses=problem_responses(413))
async def upload_dataset(
    _: Writer,
    service: ServiceDep,
    request: Request,
    name: Annotated[str, Query(min_length=1, max_length=255, examples=["chats.jsonl"])],
    column: Annotated[str | None, Query(max_length=256, description="Where the text is, if that is unclear.")] = None,
) -> Dataset:
    """The body is the file itself. It is read to the end, and a file that yields no samples is refused."""
    hint = "Keep a part of it: calibration reads only a few megabytes."
    with datasets.upload_folder(service) as folder:
        path = Path(folder, "data")
        with path.open("wb") as file:
            async for piece in limited_stream(request, service.settings.max_upload_bytes, hint):
                await run_in_threadpool(file.write, piece)
        return Dataset.model_validate(await run_in_threadpool(datasets.store_dataset, service, path, name, column))


@router.get("")
def list_datasets(_: Reader, service: ServiceDep, after: After = None, limit: Limit = 20) -> Page[Dataset]:
    """Newest first."""
    with service.db.read() as session:
        query = newest_first(select(models.Dataset), models.Dataset.id, after)
        return page_of(session, query, limit, Dataset.model_validate)


@router.get("/{dataset_id}", responses=problem_responses(404))
def get_dataset(_: Reader, service: ServiceDep, dataset_id: str) -> Dataset:
    with service.db.read() as session:
        return Dataset.model_validate(datasets.find_dataset(session, dataset_id))


@router.delete("/{dataset_id}", status_code=204, responses=problem_responses(404, 409))
def delete_dataset(_: Writer, service: ServiceDep, dataset_id: str) -> None:
    with service.db.write() as session:
        datasets.delete_dataset(session, dataset_id)
