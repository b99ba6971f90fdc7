"""The encoding of a text file that a person saved."""

import codecs
import re
from collections.abc import Iterable

WINDOWS_WESTERN = "cp1252"

# UTF-32 LE comes first because its mark begins with that of UTF-16 LE.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SNIFFED_BYTES = 4096
# Western text has an accent here and there. Cyrillic, Greek and East Asian code pages give runs, and DOS and
# Mac OS put letters where Windows has nothing, or a quote or dash that no word would hold.
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\x80-\xff]{4}|[a-z][\x82-\x84\x86-\x89\x8b]|[a-z]\x8e")
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")


FENCE = re.compile(r"(?m)^```\w*[ \t]*$")
"""A line that opens or closes a Markdown code block, as is left around data pasted from a chat or a README."""


class UndecodableError(ValueError):
    """Says why the bytes are not text, and on which line."""


def detect_encoding(chunks: Iterable[bytes]) -> str:
    """The codec that decodes all of `chunks`: a Unicode one, or Windows-1252 where nothing speaks against it."""
    unicode_codec = decoder = None
    line = 1
    failed_on: int | None = None
    western = True
    for chunk in chunks:
        if decoder is None:
            unicode_codec = _unicode_codec(chunk)
            decoder = codecs.getincrementaldecoder(unicode_codec)()
            western = unicode_codec == "utf-8"
        if western and not chunk.isascii():
            western = not (_NOT_WESTERN.search(chunk) or _UTF8_SEQUENCE.search(chunk))
        if failed_on is None:
            try:
                text = decoder.decode(chunk)
            except UnicodeDecodeError as error:
                failed_on = line + error.object[: error.start].count(b"\n")
            else:
                if "\0" in text:
                    line += text.count("\n", 0, text.index("\0"))
                    raise UndecodableError(f"line {line:,} holds a NUL byte, so it is not text")
                line += text.count("\n")
    if failed_on is None and decoder is not None and decoder.getstate()[0]:
        failed_on = line
    if failed_on is None:
        return unicode_codec or "utf-8"
    if western:
        return WINDOWS_WESTERN
    raise UndecodableError(f"line {failed_on:,} is not valid {str(unicode_codec).upper()}")


def _unicode_codec(start: bytes) -> str:
    for mark, codec in _MARKS:
        if start.startswith(mark):
            return codec
    even, odd = (start[offset:_SNIFFED_BYTES:2].count(0) for offset in (0, 1))
    if max(even, odd) > 8 * min(even, odd) and 16 * max(even, odd) > len(start[:_SNIFFED_BYTES]):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
