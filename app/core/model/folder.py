"""Models in local folders."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from app.core.errors import QuantkilnError
from app.core.model.files import CONFIG_FILE, INDEX_FILE, SINGLE_WEIGHTS_FILE, ModelFiles, ReadStart, read_model
from app.core.paths import open_real, real_path


def read_folder(folder: Path, roots: Sequence[Path] | None = None) -> ModelFiles:
    """Read a folder's config and headers. With `roots`, the folder and all that it links to must lie under them."""
    if roots is not None:
        real_path(folder, roots, "model")
    with reading(folder):
        if not folder.is_dir():
            hint = "Give the absolute path of the folder that holds config.json, or a Hub id."
            raise QuantkilnError("model_not_found", f"{folder} is not a folder.", hint, "model")
        paths = [path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file()]
        if roots is not None:
            for path in paths:
                real_path(path, roots, "model")
        sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}
        return read_model(str(folder), sizes, folder_reader(folder, roots))


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Turns a failure to read any of a model's files into a named error."""
    try:
        yield
    except OSError as error:
        message = f"{folder} cannot be read: {error.strerror}."
        raise QuantkilnError("model_unreadable", message, "Check the path and its permissions.", "model") from None


def folder_reader(folder: Path, roots: Sequence[Path] | None = None) -> ReadStart:
    def read_start(name: str, count: int) -> bytes:
        with open_real(real_path(folder / name, roots, "model")) as file:
            return file.read(min(count, os.fstat(file.fileno()).st_size))

    return read_start


def real_files(folder: Path, files: ModelFiles, roots: Sequence[Path] | None = None) -> dict[str, Path]:
    """Where each file that a job reads really is."""
    index = [] if SINGLE_WEIGHTS_FILE in files.sizes else [INDEX_FILE]
    names = (CONFIG_FILE, *index, *files.weight_files, *files.side_files)
    return {name: real_path(folder / name, roots, "model") for name in names}


def fingerprint_of(real: Mapping[str, Path]) -> str:
    """Changes when a file does, or a link is pointed elsewhere. So a worker reads only what the plan allowed."""
    digest = hashlib.sha256()
    for name, path in real.items():
        status = path.lstat()
        digest.update(ascii((name, str(path), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()
