"""Rows of CSV and TSV, as programs and spreadsheets write them."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from app.core.datasets.limits import MAX_ROW_CHARACTERS, dataset_error
from app.core.datasets.rows import Row, names_a_sample, names_known_columns
from app.core.datasets.samples import plain_name
from app.core.encoding import FENCE

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # A table of one column, in which a comma is only a comma.
_TITLE_ROWS = 20
_ROWS_COMPARED = 30
_NAME = re.compile(r"(?!.*[.!?]$)[\w#(][\w ()#:/%.-]{0,47}")
_IDENTIFIER = re.compile(r"[^\W\d][\w.-]*")

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


@dataclass(frozen=True)
class Table:
    delimiter: str
    header_line: int
    quoted: bool = True


def find_table(head: str, column: str | None, named_table: bool) -> Table | None:
    """Where the header is and what separates the cells, or None for plain text.

    Prose has commas too, so a file that is not named as a table must look like one in every row.
    """
    candidates = {delimiter: _first_rows(head, delimiter) for delimiter in (*_DELIMITERS, _NO_DELIMITER)}
    found: list[tuple[tuple[bool, bool, bool, int, int], Table]] = []
    for delimiter, rows in candidates.items():
        for index, (line, cells) in enumerate(rows[:_TITLE_ROWS]):
            names = [cell.strip() for cell in cells if cell.strip()]
            if (len(cells) == 1) != (delimiter == _NO_DELIMITER) or not all(map(_NAME.fullmatch, names)):
                continue
            widths = [len(row) for _, row in rows[index + 1 :]]
            regular = widths.count(len(cells)) >= 0.8 * len(widths)
            known = names_known_columns(names, column)
            if len(cells) == 1:
                known |= named_table and names_a_sample(cells[0])
                is_label = index == 0 and bool(_IDENTIFIER.fullmatch(cells[0]))
                is_header = (known and (named_table or index == 0)) or (named_table and is_label)
            elif known:
                is_header = named_table or regular
            elif named_table:
                is_header = regular and len(names) >= len(cells) - 1
            else:
                is_header = regular and index == 0 and len(widths) > 2 and all(map(_IDENTIFIER.fullmatch, cells))
            if is_header:
                quoted = delimiter != "\t" or _quotes_pair_up(head)
                has_id = any(plain_name(name).rpartition("_")[2] == "id" for name in names)  # A title has none.
                found.append(((known, has_id, len(names) > 1, -line, len(cells)), Table(delimiter, line, quoted)))
    if found:
        return max(found, key=lambda candidate: candidate[0])[1]
    if named_table:
        _refuse_table_without_header(candidates)
    return None


def read_table_rows(lines: Iterable[str], table: Table) -> Iterator[Row]:
    reader = csv.reader(
        _without_padding(itertools.islice(lines, table.header_line - 1, None)),
        delimiter=table.delimiter,
        quoting=csv.QUOTE_MINIMAL if table.quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = table.header_line
    try:
        header = next(reader)
        names = [plain_name(name) for name in header]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            message = f"The header on line {line:,} has two columns named `{repeated[0]}`."
            raise dataset_error("invalid_table", message, "Rename or remove one of them.")
        width = max(index for index, name in enumerate(names) if name) + 1
        line = table.header_line + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells[width:]):
                message = f"Line {line:,} has {len(cells)} cells, but the header has {width}."
                hint = f"Put double quotes around each cell that holds {table.delimiter!r}."
                raise dataset_error("invalid_table", message, hint)
            is_fence = len(cells) == 1 and FENCE.fullmatch(cells[0])
            if not is_fence and [plain_name(cell[:64]) for cell in cells] != names:  # Joined files repeat the header.
                yield f"line {line:,}", dict(itertools.zip_longest(names[:width], cells[:width]))
            line = table.header_line + reader.line_num
    except csv.Error as error:
        message = f"The row that starts on line {line:,} has a misplaced or unclosed quote ({error})."
        raise dataset_error("invalid_table", message, 'Inside a quoted cell, write each " as "".') from None


def _without_padding(lines: Iterable[str]) -> Iterator[str]:
    """Spaces after a row's closing quote are not a misplaced quote."""
    for line in lines:
        trimmed = line.rstrip(" \n")
        yield trimmed + "\n" if trimmed.endswith('"') and not trimmed.endswith('""') else line


def _first_rows(head: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    for cells in reader:
        if any(cell.strip() for cell in cells) and not FENCE.fullmatch(cells[0]):
            rows.append((line, cells))
        if len(rows) == _TITLE_ROWS + _ROWS_COMPARED:
            break
        line = reader.line_num + 1
    return rows


def _quotes_pair_up(head: str) -> bool:
    """Many programs write TSV with no quoting at all, so that a cell may merely begin with a quote."""
    try:
        list(csv.reader(io.StringIO(head), delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" not in str(error)
    return True


def _refuse_table_without_header(candidates: dict[str, list[tuple[int, list[str]]]]) -> None:
    for rows in candidates.values():
        widths = {len(cells) for _, cells in rows}
        if len(rows) > 2 and len(widths) == 1 and widths != {1}:
            message = f"Line {rows[0][0]:,} starts a table of {widths.pop()} columns, but no header names them."
            hint = "Add a first line such as `id,text` or `prompt,response`. If it is plain text, name the file .txt."
            raise dataset_error("missing_header", message, hint)
