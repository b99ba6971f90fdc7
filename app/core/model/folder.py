"""Models in local folders."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from app.core.errors import QuantkilnError
from app.core.model.files import CONFIG_FILE, ModelFiles, ReadStart, read_model


def read_folder(folder: Path, roots: Sequence[Path] | None = None) -> ModelFiles:
    """Read a folder's config and headers. With `roots`, the folder and all that it links to must lie under them."""
    if roots is not None:
        require_under_roots(folder, roots, "model")
    try:
        if not folder.is_dir():
            hint = "Give the absolute path of the folder that holds config.json, or a Hub id."
            raise QuantkilnError("model_not_found", f"{folder} is not a folder.", hint, "model")
        paths = [path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file()]
        if roots is not None:
            for path in paths:
                require_under_roots(path, roots, "model")
        sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}
        return read_model(str(folder), sizes, folder_reader(folder))
    except OSError as error:
        message = f"{folder} cannot be read: {error.strerror}."
        raise QuantkilnError("model_unreadable", message, "Check the path and its permissions.", "model") from None


def folder_reader(folder: Path) -> ReadStart:
    def read_start(name: str, count: int) -> bytes:
        path = folder / name
        with path.open("rb") as file:
            return file.read(min(count, path.stat().st_size))

    return read_start


def require_under_roots(path: Path, roots: Sequence[Path], field: str) -> None:
    try:
        resolved = path.resolve()
        allowed = any(resolved.is_relative_to(root.resolve()) for root in roots)
    except (OSError, ValueError, RuntimeError):  # A NUL in the name, or a loop of links.
        allowed = False
    if not allowed:
        raise QuantkilnError(
            "path_not_allowed",
            f"{path} is, or links to, a place outside the folders that this server may read.",
            "Move it under one of QUANTKILN_LOCAL_ROOTS, or have the operator add its folder there.",
            field,
        )


def folder_fingerprint(folder: Path, files: ModelFiles) -> str:
    """Changes when a file that a job reads does, without reading the weights."""
    digest = hashlib.sha256(str(folder.resolve()).encode(errors="surrogateescape"))
    for name in (CONFIG_FILE, *files.weight_files, *files.side_files):
        status = (folder / name).stat()
        digest.update(repr((name, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()
