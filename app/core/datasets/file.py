"""A calibration file. Its bytes decide how it is read; its name only settles what they leave open."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal, TextIO, cast

from app.core.datasets.json_rows import looks_like_json, read_json_rows
from app.core.datasets.limits import (
    MAX_BYTES,
    MAX_ROW_CHARACTERS,
    bounded_lines,
    dataset_error,
    row_too_large,
    too_large,
)
from app.core.datasets.rows import Row, samples_in
from app.core.datasets.samples import Sample, text_of
from app.core.datasets.tables import Table, find_table, read_table_rows
from app.core.encoding import WINDOWS_WESTERN, UndecodableError, detect_encoding
from app.core.errors import QuantkilnError

Format = Literal["jsonl", "json", "csv", "tsv", "parquet", "text"]

_GZIP = b"\x1f\x8b"
_CHUNK_BYTES = 2**20
_HEAD_CHARACTERS = 2**18
_FORMATS_HINT = "Use JSON Lines, JSON, CSV, TSV, Parquet or plain text, gzipped or not."
_FOREIGN = {
    rb"PK\x03\x04": "a ZIP archive or an Excel workbook",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word file",
    rb"%PDF-": "a PDF",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"BZh\d1AY": "compressed with bzip2",
    rb"\xfd7zXZ": "compressed with xz",
    _GZIP: "gzipped twice",
    rb"(?s:.{257})ustar[\x00 ]": "a tar archive",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"\x89PNG|\xff\xd8\xff": "an image",
    rb"version https://git-lfs": "a Git LFS pointer, not the data that it points to",
    rb"\s*(?i:<!doctype html|<html)": "a web page, as a failed download leaves",
}


class DatasetFile:
    """Iterate, as often as needed, for the samples. Memory is bounded by one row."""

    def __init__(self, path: Path, column: str | None = None, name: str | None = None) -> None:
        """`name` is the file's own, when it is stored under another."""
        self.path = path
        self.column = column
        self.notes: list[str] = []
        self._encoding = "utf-8"
        self._table: Table | None = None
        self.format = self._detect_format(Path((name or path.name).lower().removesuffix(".gz")).suffix)
        if column and self.format == "text":
            message = f"`calibration.column` is {column!r}, but the file is plain text: no header names that column."
            raise QuantkilnError("unknown_column", message, "Remove the field.", "calibration.column")

    def __iter__(self) -> Iterator[Sample]:
        if self.format == "text":
            with self._open_text() as text:
                # Indentation stays, because neighbouring lines are joined again for calibration.
                yield from filter(None, map(str.rstrip, bounded_lines(text)))
            return
        for number, sample in enumerate(samples_in(self._rows(), self.column), start=1):
            if len(text_of(sample)) > MAX_ROW_CHARACTERS:
                raise row_too_large(f"sample {number:,}")
            yield sample

    def _rows(self) -> Iterator[Row]:
        if self.format == "parquet":
            from app.core.datasets.parquet import read_parquet_rows

            with self._open() as stream:
                yield from read_parquet_rows(stream)
            return
        with self._open_text() as text:
            if self._table:
                yield from read_table_rows(bounded_lines(text), self._table)
            else:
                yield from read_json_rows(text, self.column)

    def _detect_format(self, suffix: str) -> Format:
        with self._open() as stream:
            start = stream.read(512)
        for signature, kind in _FOREIGN.items():
            if re.match(signature, start):
                raise dataset_error("unsupported_dataset", f"The file is {kind}.", _FORMATS_HINT)
        if start.startswith(b"PAR1"):
            for _ in self._chunks():  # This only enforces the limit on size.
                pass
            return "parquet"
        try:
            self._encoding = detect_encoding(self._chunks())
        except UndecodableError as error:
            raise dataset_error("invalid_encoding", f"The file's {error}.", "Save it as UTF-8 text.") from None
        if self._encoding == WINDOWS_WESTERN:
            self.notes.append("The file is not UTF-8 and was read as Windows-1252. If accents look wrong, convert it.")
        with self._open_text() as text:
            head = text.read(_HEAD_CHARACTERS).lstrip("\ufeff")
        if looks_like_json(head, named_json=suffix in (".json", ".jsonl", ".ndjson")):
            return "jsonl" if re.match(r'\s*(\{[^\n]*\}|"[^\n]*")[ \t]*\n\s*[{"]', head) else "json"
        self._table = find_table(head, self.column, named_table=suffix in (".csv", ".tsv", ".tab"))
        if self._table:
            return "tsv" if self._table.delimiter == "\t" else "csv"
        return "text"

    def _chunks(self) -> Iterator[bytes]:
        if self.path.stat().st_size > MAX_BYTES:
            raise too_large()
        with self._open() as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                if stream.tell() > MAX_BYTES:
                    raise too_large()
                yield chunk

    @contextmanager
    def _open_text(self) -> Iterator[TextIO]:
        with self._open() as stream, io.TextIOWrapper(stream, self._encoding) as text:
            yield text

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            if not self.path.is_file():
                raise dataset_error("dataset_not_found", f"{self.path} is not a file.", "Check the path.")
            with self.path.open("rb") as file:
                yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek(2).startswith(_GZIP) else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            message = f"The gzip file is damaged or cut short: {error}."
            raise dataset_error("corrupt_dataset", message, "Compress or download it again.") from None
        except OSError as error:
            message = f"{self.path} cannot be read: {error.strerror}."
            raise dataset_error("dataset_unreadable", message, "Check the path and its permissions.") from None
