"""Documents are what calibration shuffles: samples without their repeats, in pieces of a useful size."""

import hashlib
from collections.abc import Iterable, Iterator

from app.core.datasets.samples import Sample, text_of

CHARACTERS_PER_TOKEN = 4
"""Typical of English prose. Code and most other languages give more tokens."""

_PASSAGE_CHARACTERS = 2048
_MAX_DOCUMENT_CHARACTERS = 8192
# Shorter lines of a text, such as `else:`, recur without being repeats.
_MIN_REPEATED_LINE = 24
# A million distinct samples are far more than calibration needs, and bound the memory.
_MAX_REMEMBERED = 2**20


def fingerprint(text: str) -> bytes:
    """Equal for texts that differ only in case and spacing."""
    return hashlib.blake2b("".join(text.casefold().split()).encode(errors="replace"), digest_size=8).digest()


def documents_in(samples: Iterable[Sample], are_lines: bool = False) -> Iterator[Sample]:
    """With `are_lines`, neighbours belong together and are joined into passages."""
    if are_lines:
        samples = passages(map(text_of, _distinct(samples, _MIN_REPEATED_LINE)))
    return _distinct(piece for sample in samples for piece in _pieces(sample))


def passages(lines: Iterable[str]) -> Iterator[str]:
    passage: list[str] = []
    size = 0
    for line in lines:
        passage.append(line)
        size += len(line) + 1
        if size >= _PASSAGE_CHARACTERS:
            yield "\n".join(passage)
            passage, size = [], 0
    if passage:
        yield "\n".join(passage)


def _pieces(sample: Sample) -> Iterator[Sample]:
    if not isinstance(sample, str):
        yield sample
        return
    start = 0
    while len(sample) - start > _MAX_DOCUMENT_CHARACTERS:
        earliest, latest = start + _MAX_DOCUMENT_CHARACTERS // 2, start + _MAX_DOCUMENT_CHARACTERS
        breaks = (sample.rfind(mark, earliest, latest) for mark in ("\n\n", "\n", ". ", " "))
        end = next((position + 1 for position in breaks if position >= 0), latest)
        yield sample[start:end]
        start = end
    yield sample[start:]


def _distinct(samples: Iterable[Sample], shortest: int = 0) -> Iterator[Sample]:
    seen: set[bytes] = set()
    for sample in samples:
        text = text_of(sample)
        if len(text) >= shortest:
            key = fingerprint(text)
            if key in seen:
                continue
            if len(seen) < _MAX_REMEMBERED:
                seen.add(key)
        yield sample
