"""Write safetensors shards from byte ranges of other files."""

import errno
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from app.core.dtypes import DTYPE_BYTES
from app.core.errors import QuantkilnError
from app.core.model.files import INDEX_FILE, SINGLE_WEIGHTS_FILE
from app.core.model.headers import Tensor, encode_header

SHARD_BYTES = 5 * 10**9
_BLOCK_BYTES = 8 * 2**20
_NO_KERNEL_COPY = (errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM)


@dataclass(frozen=True, slots=True)
class Entry:
    name: str  # The name to save it under.
    folder: Path
    tensor: Tensor


def write_shards(
    entries: Sequence[Entry], destination: Path, on_shard: Callable[[int, int], None], shard_bytes: int = SHARD_BYTES
) -> None:
    shards = list(_split(entries, shard_bytes))
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        on_shard(number - 1, len(shards))
        file = SINGLE_WEIGHTS_FILE if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_file(shard, destination / file)
        weight_map |= {entry.name: file for entry in shard}
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(entry.tensor.nbytes for entry in entries)}, "weight_map": weight_map}
        (destination / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _split(entries: Sequence[Entry], shard_bytes: int) -> Iterator[list[Entry]]:
    shard: list[Entry] = []
    size = 0
    for entry in sorted(entries, key=lambda entry: entry.name):
        if shard and size + entry.tensor.nbytes > shard_bytes:
            yield shard
            shard, size = [], 0
        shard.append(entry)
        size += entry.tensor.nbytes
    yield shard


def write_file(entries: list[Entry], path: Path) -> None:
    # Wide types go first so that every tensor is aligned when the file is mapped.
    entries = sorted(entries, key=lambda entry: (-DTYPE_BYTES[entry.tensor.dtype], entry.name))
    with path.open("wb") as output:
        output.write(encode_header((entry.name, entry.tensor) for entry in entries))
        output.flush()
        for source_path, start, count in _runs(entries):
            with source_path.open("rb", buffering=0) as source:
                while count:
                    copied = _copy(source.fileno(), output.fileno(), start, count)
                    if not copied:
                        message = f"{source_path.name} ended before its last tensor."
                        raise QuantkilnError("corrupt_weights", message, "It changed during the job. Retry.")
                    start, count = start + copied, count - copied


def _runs(entries: list[Entry]) -> list[tuple[Path, int, int]]:
    """Ranges to copy, with neighbours joined."""
    runs: list[tuple[Path, int, int]] = []
    for entry in entries:
        path, start, count = entry.folder / entry.tensor.file, entry.tensor.start, entry.tensor.nbytes
        if runs and runs[-1][0] == path and runs[-1][1] + runs[-1][2] == start:
            runs[-1] = (path, runs[-1][1], runs[-1][2] + count)
        else:
            runs.append((path, start, count))
    return runs


def _copy(source: int, output: int, start: int, count: int) -> int:
    try:
        return os.copy_file_range(source, output, count, start)
    except OSError as error:
        if error.errno not in _NO_KERNEL_COPY:
            raise
    return os.write(output, os.pread(source, min(count, _BLOCK_BYTES), start))
