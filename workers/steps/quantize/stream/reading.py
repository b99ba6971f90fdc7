"""Read tensors from safetensors files straight into the buffers that the device copies from."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from app.core.errors import QuantkilnError
from app.core.model.headers import Tensor

TORCH_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}
_PIECE_BYTES = 32 * 2**20
_READERS = 8  # One thread copies from the page cache at a fraction of the memory's speed.


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def read_into(folder: Path, reads: Sequence[tuple[Tensor, torch.Tensor]]) -> None:
    """Fill each contiguous host tensor with a stored tensor's bytes."""
    pieces = []
    for stored, destination in reads:
        buffer = bytes_of(destination)
        if len(buffer) != stored.nbytes:
            message = f"{stored.file} has {list(stored.shape)} where the config implies {list(destination.shape)}."
            raise QuantkilnError("invalid_config", message, "The config and the weights are not of one model.", "model")
        pieces += [
            (stored.file, stored.start + at, buffer[at : at + _PIECE_BYTES])
            for at in range(0, len(buffer), _PIECE_BYTES)
        ]

    def read(file: str, start: int, buffer: memoryview) -> None:
        with (folder / file).open("rb", buffering=0) as source:
            if os.preadv(source.fileno(), [buffer], start) != len(buffer):
                raise QuantkilnError("corrupt_weights", f"{file} ended early.", "It changed during the job. Retry.")

    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(lambda piece: read(*piece), pieces))
