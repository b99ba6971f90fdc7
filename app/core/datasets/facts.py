"""How much text a calibration file holds."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from app.core.datasets.documents import CHARACTERS_PER_TOKEN, documents_in
from app.core.datasets.file import DatasetFile, Format
from app.core.datasets.limits import dataset_error
from app.core.datasets.samples import Sample, text_of

RowKind = Literal["text", "chat", "mixed"]


class DatasetFacts(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    format: Format
    kind: RowKind
    """Chats need a model with a chat template."""
    rows: int
    characters: int
    estimated_tokens: int
    """Rows that repeat count once."""
    notes: list[str] = []
    """What had to be assumed to read the file."""


def inspect_dataset(path: Path, column: str | None = None, name: str | None = None) -> DatasetFacts:
    """Read the whole file, so that a bad row is found now. `name` is its own, when it is stored under another."""
    file = DatasetFile(path, column, name)
    return facts_of(file, file)


def facts_of(file: DatasetFile, samples: Iterable[Sample]) -> DatasetFacts:
    rows = chats = characters = 0

    def counted() -> Iterator[Sample]:
        nonlocal rows, chats, characters
        for sample in samples:
            rows += 1
            chats += not isinstance(sample, str)
            characters += len(text_of(sample))
            yield sample

    distinct = sum(len(text_of(document)) for document in documents_in(counted(), are_lines=file.format == "text"))
    if not rows:
        raise dataset_error(
            "empty_dataset", "The file holds no text.", "Give a file with a text or a chat in each row."
        )
    return DatasetFacts(
        format=file.format,
        kind=kind_of(chats, rows),
        rows=rows,
        characters=characters,
        estimated_tokens=distinct // CHARACTERS_PER_TOKEN,
        notes=file.notes,
    )


def kind_of(chats: int, rows: int) -> RowKind:
    return "text" if not chats else "chat" if chats == rows else "mixed"
