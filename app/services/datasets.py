"""Uploaded calibration files."""

import tempfile
from datetime import timedelta
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.core.datasets import inspect_dataset
from app.core.errors import QuantkilnError
from app.core.manifest import sha256_of
from app.core.spec import Spec
from app.core.spec.recipe import Calibration
from app.core.states import JobStatus
from app.db.base import new_id
from app.db.models import Dataset, Job
from app.services.context import Service
from app.services.errors import ConflictError, NotFoundError
from app.services.garbage import DATASETS, discard
from app.services.planning import DATASET_FIELD, CalibrationData, is_upload


def upload_folder(service: Service) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="upload-", dir=service.settings.home)


def store_dataset(service: Service, path: Path, name: str, column: str | None = None) -> Dataset:
    """Read the whole file, and keep it only if it yields samples."""
    facts = inspect_dataset(path, column, name)
    dataset = Dataset(
        id=new_id("ds"),
        name=name,
        size=path.stat().st_size,
        sha256=sha256_of(path),
        column=column,
        **facts.model_dump(include={"format", "kind", "rows", "characters", "estimated_tokens", "notes"}),
    )
    with service.db.write() as session:
        # This covers the case that the process dies half way.
        discard(session, f"{DATASETS}/{dataset.id}", delay=timedelta(hours=6))
    service.store.put(dataset_key(dataset.id), path, lambda _: None)
    with service.db.write() as session:
        session.add(dataset)
    return dataset


def dataset_key(dataset_id: str) -> str:
    return f"{DATASETS}/{dataset_id}/data"


def find_dataset(session: Session, dataset_id: str) -> Dataset:
    dataset = session.get(Dataset, dataset_id)
    if dataset is None:
        raise NotFoundError("dataset", dataset_id, "Upload the file with POST /v1/datasets, and use the id it returns.")
    return dataset


def delete_dataset(session: Session, dataset_id: str) -> None:
    dataset = find_dataset(session, dataset_id)
    unfinished = Job.status.in_([JobStatus.QUEUED, JobStatus.RUNNING])
    for job_id, spec in session.execute(
        select(Job.id, Job.spec).where(unfinished, Job.dataset_digest == dataset.sha256)
    ):
        if spec["calibration"]["dataset"] == dataset_id:
            raise ConflictError("dataset_in_use", f"{job_id} still needs it.", "Wait for the job, or cancel it.")
    session.delete(dataset)
    discard(session, f"{DATASETS}/{dataset_id}")


def uploaded_data(service: Service, calibration: Calibration) -> CalibrationData:
    with service.db.read() as session:
        try:
            dataset = find_dataset(session, calibration.dataset)
        except NotFoundError as error:
            raise QuantkilnError(**error.problem.model_dump() | {"field": DATASET_FIELD}) from None
    if calibration.column == dataset.column:
        return CalibrationData(dataset.sha256, dataset.estimated_tokens, dataset.kind)
    with upload_folder(service) as folder:
        path = Path(folder, "data")
        service.store.get(dataset_key(dataset.id), path, lambda _: None)
        facts = inspect_dataset(path, calibration.column, dataset.name)
    return CalibrationData(dataset.sha256, facts.estimated_tokens, facts.kind)


def with_upload_column(session: Session, spec: Spec) -> Spec:
    """A spec that names no column takes the one that its data set was uploaded with."""
    calibration = spec.calibration
    dataset = session.get(Dataset, calibration.dataset) if is_upload(calibration.dataset) else None
    if calibration.column or dataset is None:
        return spec
    return spec.model_copy(update={"calibration": calibration.model_copy(update={"column": dataset.column})})
