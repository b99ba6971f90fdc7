"""What a calibration file may cost, and the errors that its readers share."""

from collections.abc import Iterator
from typing import TextIO

from app.core.errors import QuantkilnError
from app.core.text import format_bytes

MAX_BYTES = 2**30
"""The limit applies after decompression."""
MAX_ROW_CHARACTERS = 16 * 2**20


def dataset_error(code: str, message: str, hint: str) -> QuantkilnError:
    return QuantkilnError(code, message, hint, "calibration.dataset")


def too_large() -> QuantkilnError:
    message = f"The data set holds more than {format_bytes(MAX_BYTES)} once decompressed."
    return dataset_error("dataset_too_large", message, "Keep a part of it: calibration reads only a few megabytes.")


def row_too_large(place: str) -> QuantkilnError:
    message = f"The row at {place} is longer than {MAX_ROW_CHARACTERS:,} characters."
    return dataset_error("row_too_large", message, "Save the file as JSON Lines, with one document a line.")


def bounded_lines(text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise row_too_large(f"line {number:,}")
        # Byte-order marks start the file, and the later parts of files that were joined. DOS ends one with Ctrl-Z.
        yield line.lstrip("\ufeff").removesuffix("\x1a")
