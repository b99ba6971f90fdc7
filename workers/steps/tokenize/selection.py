"""Which documents are held out, and in what order the others calibrate.

Both follow from a digest of each document's text. So neither depends on the order of the rows, the held-out text is
the same for every seed and sample count, and a file of any size is sampled evenly in bounded memory.
"""

import hashlib
import heapq
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from app.core.datasets.documents import fingerprint
from app.core.datasets.options import MAX_HELD_OUT_SHARE
from app.core.datasets.samples import Sample, text_of

# More than any tokenizer needs, so that the documents kept always fill the tokens wanted.
_CHARACTERS_KEPT_PER_TOKEN = 24
# Held-out documents have the lowest digests. Calibrating on this part of the range last makes the checkpoint
# independent of `verify` unless text is scarce.
_RESERVED_DIGESTS = 2**64 // 8
_SENTENCE_BREAK = re.compile(r"\n|(?<=[.!?])\s")
_MIN_SENTENCE_CHARACTERS = 48


def held_out_order(documents: Iterable[Sample], tokens: int) -> list[Sample]:
    candidates, characters = _lowest(documents, _digest, 4 * tokens)
    allowed = characters * MAX_HELD_OUT_SHARE
    chosen = []
    for document in candidates:
        if (size := len(text_of(document))) <= allowed:
            allowed -= size
            chosen.append(document)
    return chosen


def calibration_order(documents: Iterable[Sample], tokens: int, seed: int, held_out: Sequence[Sample]) -> list[Sample]:
    held_digests = {_digest(document) for document in held_out}
    counts = Counter(sentence for document in held_out for sentence in set(_sentences(document)))
    # A preamble that many rows share is part of their format, like a chat template.
    held_sentences = {sentence for sentence, count in counts.items() if count < max(3, len(held_out) / 8)}

    def rank(document: Sample) -> int:
        digest = _digest(document)
        shuffled = hashlib.blake2b(f"{seed}:{digest}".encode(), digest_size=8).digest()
        return (digest < _RESERVED_DIGESTS) << 64 | int.from_bytes(shuffled)

    return [
        document
        for document in _lowest(documents, rank, tokens + sum(len(text_of(held)) for held in held_out))[0]
        if _digest(document) not in held_digests and held_sentences.isdisjoint(_sentences(document))
    ]


def _digest(document: Sample) -> int:
    return int.from_bytes(fingerprint(text_of(document)))


def _sentences(document: Sample) -> Iterator[bytes]:
    if not isinstance(document, str):
        document = "\n".join(message["content"] for message in document.messages if message["role"] != "system")
    sentences = (sentence.strip() for sentence in _SENTENCE_BREAK.split(document))
    return (fingerprint(sentence) for sentence in sentences if len(sentence) >= _MIN_SENTENCE_CHARACTERS)


def _lowest(documents: Iterable[Sample], rank: Callable[[Sample], int], tokens: int) -> tuple[list[Sample], int]:
    """Enough of the lowest-ranked documents for `tokens`, in order, and the characters in all documents."""
    heap: list[tuple[int, int, int, Sample]] = []
    kept = total = 0
    for index, document in enumerate(documents):
        size = len(text_of(document))
        heapq.heappush(heap, (-rank(document), -index, size, document))
        kept += size
        total += size
        while kept - heap[0][2] >= tokens * _CHARACTERS_KEPT_PER_TOKEN:
            kept -= heapq.heappop(heap)[2]
    return [entry[3] for entry in sorted(heap, reverse=True)], total
