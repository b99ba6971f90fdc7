"""The three places that calibration text comes from, behind one shape."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from app.core.datasets import DatasetFile, Sample
from app.core.datasets.builtin import python_texts
from app.core.datasets.documents import documents_in
from app.core.errors import QuantkilnError
from app.core.spec.recipe import BUILTIN_DATASET, Calibration
from workers.steps.tokenize.hub import HubDataset


@dataclass(frozen=True)
class Source:
    name: str
    documents: Callable[[int], Iterable[Sample]]
    """The documents to choose that many tokens from."""
    config: str | None = None
    split: str | None = None
    commit: str | None = None
    notes: Sequence[str] = ()


def open_source(calibration: Calibration, path: Path | None) -> Source:
    if path is not None:
        _refuse_fields(calibration, "a file", "config", "split")
        file = DatasetFile(path, calibration.column)
        are_lines = file.format == "text"
        return Source(calibration.dataset, lambda _: documents_in(file, are_lines), notes=file.notes)
    if calibration.dataset == BUILTIN_DATASET:
        _refuse_fields(calibration, BUILTIN_DATASET, "config", "split", "column")
        documents = list(documents_in(python_texts()))
        return Source(BUILTIN_DATASET, lambda _: documents)
    hub = HubDataset(calibration)
    return Source(hub.name, hub.documents, hub.config, hub.split, hub.commit)


def _refuse_fields(calibration: Calibration, source: str, *fields: str) -> None:
    for field in fields:
        if getattr(calibration, field) is not None:
            message = f"`calibration.{field}` does not apply to {source}."
            raise QuantkilnError("invalid_value", message, "Remove the field.", f"calibration.{field}")
