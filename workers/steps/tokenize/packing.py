"""Lay documents end to end in rows of equal length, so that no token is padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from app.core.datasets.samples import Sample
from workers.steps.tokenize.encoder import Encoder

Tokens = npt.NDArray[np.int32]

_BATCH_DOCUMENTS = 64


@dataclass(frozen=True)
class Samples:
    tokens: Tokens
    used: Sequence[Sample]


def pack(documents: Sequence[Sample], encoder: Encoder, rows: int, length: int, cut_documents: bool = False) -> Samples:
    """Up to `rows` full rows. With `cut_documents`, no document gives more than a row's worth."""
    full: list[Tokens] = []
    row: list[int] = []
    used = 0
    for count, ids in enumerate(_encoded(documents, encoder), start=1):
        position, end = 0, min(len(ids), length) if cut_documents else len(ids)
        while position < end and len(full) < rows:
            # Models trained with a first token, Gemma above all, go astray in a sequence that lacks it.
            if not row and encoder.bos is not None:
                row.append(encoder.bos)
            if row and ids[position] == row[-1] == encoder.bos:
                position += 1
                continue
            taken = ids[position : min(end, position + length - len(row))]
            row += taken
            position += len(taken)
            if len(row) == length:
                full.append(np.array(row, np.int32))
                row, used = [], count
        if len(full) == rows:
            break
    return Samples(np.array(full, np.int32).reshape(-1, length), documents[:used])


def _encoded(documents: Sequence[Sample], encoder: Encoder) -> Iterator[list[int]]:
    for start in range(0, len(documents), _BATCH_DOCUMENTS):
        yield from encoder.encode(documents[start : start + _BATCH_DOCUMENTS])
