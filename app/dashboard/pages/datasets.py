"""Uploaded calibration data."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from sqlalchemy import select

from app.dashboard.access import SESSION_COOKIE, Form, Reader, ServiceDep, Writer, body_up_to, check_csrf
from app.dashboard.rendering import redirect, render
from app.db import models
from app.services import datasets
from app.services.context import Service
from app.services.paging import Page, newest_first, page_of
from app.services.views import Dataset

router = APIRouter(prefix="/datasets")


def recent_uploads(service: Service, after: str | None = None) -> Page[Dataset]:
    with service.db.read() as session:
        return page_of(
            session, newest_first(select(models.Dataset), models.Dataset.id, after), 50, Dataset.model_validate
        )


@router.get("")
def list_datasets(_: Reader, request: Request, service: ServiceDep, after: str | None = None) -> Response:
    limit = service.settings.max_upload_bytes
    return render(request, "datasets.html", page=recent_uploads(service, after), after=after, upload_limit=limit)


@router.post("")
async def upload_dataset(
    _: Writer,
    request: Request,
    service: ServiceDep,
    name: Annotated[str, Query(min_length=1, max_length=255)],
    column: Annotated[str, Query(max_length=256)] = "",
    csrf: Annotated[str, Header(alias="Quantkiln-Csrf")] = "",
) -> Response:
    """The body is the file itself, so the token comes in a header."""
    check_csrf(request.cookies[SESSION_COOKIE], csrf)
    pieces = body_up_to(request, service.settings.max_upload_bytes, "Upload a part of the file.")
    with datasets.upload_folder(service) as folder:
        path = Path(folder, "data")
        with path.open("wb") as file:
            async for piece in pieces:
                await run_in_threadpool(file.write, piece)
        dataset = await run_in_threadpool(datasets.store_dataset, service, path, name, column or None)
    return render(request, "uploaded.html", status=201, dataset=dataset)


@router.post("/{dataset_id}/delete")
def delete_dataset(_: Writer, _form: Form, service: ServiceDep, dataset_id: str) -> Response:
    with service.db.write() as session:
        datasets.delete_dataset(session, dataset_id)
    return redirect("/datasets")
