"""Paths that others can write to. A link may be swapped at any time, so a check holds only for a real path."""

import errno
import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from app.core.errors import QuantkilnError

_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


def real_path(path: Path, roots: Sequence[Path] | None, field: str) -> Path:
    """Where `path` leads now, which must be under one of `roots`. None allows any place."""
    try:
        resolved = path.resolve()
        if roots is None or any(resolved.is_relative_to(root.resolve()) for root in roots):
            return resolved
    except (OSError, ValueError, RuntimeError):  # A NUL in the name, or a loop of links.
        pass
    raise QuantkilnError(
        "path_not_allowed",
        f"{path} is, or links to, a place outside the folders that this server may read.",
        "Move it under one of QUANTKILN_LOCAL_ROOTS, or have the operator add its folder there.",
        field,
    )


def open_real(path: Path) -> BinaryIO:
    """Open a plain file at a path from `real_path`. Raises OSError if any part of it has since become a link."""
    folder = os.open(path.anchor, _FOLDER)
    try:
        for part in path.parts[1:-1]:
            folder, parent = os.open(part, _FOLDER, dir_fd=folder), folder
            os.close(parent)
        # Without O_NONBLOCK, a named pipe would wait for a writer.
        descriptor = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    finally:
        os.close(folder)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "it is not a file", str(path))
    return os.fdopen(descriptor, "rb")
