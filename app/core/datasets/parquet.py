"""Rows of Parquet. pyarrow is slow to import, so this module is imported only for such a file."""

from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from app.core.datasets.limits import MAX_BYTES, dataset_error, too_large
from app.core.datasets.rows import Row

# Small, because a dictionary-encoded value is stored once and expanded for every row.
_BATCH_ROWS = 32


def read_parquet_rows(stream: IO[bytes]) -> Iterator[Row]:
    try:
        file = pq.ParquetFile(stream)
        if sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)) > MAX_BYTES:
            raise too_large()
        number = expanded_bytes = 0
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            # A run of nulls takes no room, but time.
            expanded_bytes += max(batch.nbytes, 16 * batch.num_rows)
            if expanded_bytes > MAX_BYTES:
                raise too_large()
            for row in batch.to_pylist():
                number += 1
                yield f"row {number:,}", row
    except (pa.ArrowException, OSError, ValueError) as error:
        message = f"The Parquet file is damaged or cut short: {str(error).splitlines()[0].rstrip('.')}."
        raise dataset_error("corrupt_dataset", message, "Save or download it again.") from None
