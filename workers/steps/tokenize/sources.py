"""The three places that calibration text comes from, behind one shape."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from app.core.datasets import DatasetFile, Sample
from app.core.datasets.builtin import python_texts
from app.core.datasets.documents import documents_in
from app.core.datasets.options import refuse_unused_fields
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
    refuse_unused_fields(calibration, is_file=path is not None)
    if path is not None:
        file = DatasetFile(path, calibration.column)
        are_lines = file.format == "text"
        return Source(calibration.dataset, lambda _: documents_in(file, are_lines), notes=file.notes)
    if calibration.dataset == BUILTIN_DATASET:
        documents = list(documents_in(python_texts()))
        return Source(BUILTIN_DATASET, lambda _: documents)
    hub = HubDataset(calibration)
    return Source(hub.name, hub.documents, hub.config, hub.split, hub.commit)
