"""Figures and lists as messages show them."""

from collections.abc import Iterable


def format_bytes(count: float) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.2f} {unit}" if size >= 2**30 else f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def some_of(names: Iterable[object], limit: int = 3) -> str:
    """`a, b, c and 12 more`."""
    items = [str(name) for name in names]
    shown = ", ".join(items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"
