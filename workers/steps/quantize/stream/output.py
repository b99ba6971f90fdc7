"""One file a layer. Each is also linked into a folder that outlives the attempt, so that the next one resumes."""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file

from app import __version__
from app.core.model.headers import Tensor, encode_header
from workers.steps.quantize.stream.tensors import DTYPE_NAMES, Tensors, bytes_of
from workers.steps.quantize.task import Task

_CONDITIONS_FILE = "conditions.json"


class LayerFiles:
    def __init__(self, task: Task) -> None:
        self._folder, self._resume = task.context.workspace.packed, task.context.request.resume_folder
        if not task.contents.assignment.needs_calibration:
            self._resume = None  # Syncing each layer would take longer than rounding it again.
        self.batch_size = task.batch_size
        self.finished = 0
        if self._resume:
            self._take_over(task, self._resume)

    def write(self, layer: int, packed: Tensors) -> None:
        tensors = sorted(packed.items(), key=lambda item: (-item[1].element_size(), item[0]))
        path = self._folder / _file_name(layer)
        with path.open("wb") as file:
            file.write(encode_header((name, _describe(tensor)) for name, tensor in tensors))
            for _, tensor in tensors:
                file.write(bytes_of(tensor))
            if self._resume:  # Without a sync, a power cut could leave a whole-looking file of zeros.
                file.flush()
                os.fsync(file.fileno())
        if self._resume:
            # The link appears only once the file is whole. An identical build may have made it, or cleared the folder.
            with suppress(FileExistsError, FileNotFoundError):
                os.link(path, self._resume / path.name)

    def read(self, layer: int) -> Tensors:
        return load_file(self._folder / _file_name(layer))

    def _take_over(self, task: Task, resume: Path) -> None:
        conditions = _conditions(task)
        with suppress(OSError, ValueError):
            earlier = json.loads((resume / _CONDITIONS_FILE).read_text())
            # The batch size changes the order of sums, so it is kept; a GPU with less room must start again.
            if earlier["conditions"] == conditions and earlier["batch_size"] <= self.batch_size:
                self.batch_size = earlier["batch_size"]
                while (saved := resume / _file_name(self.finished)).exists():
                    os.link(saved, self._folder / saved.name)
                    self.finished += 1
                return
            task.context.warn("An earlier attempt ran on other hardware, data or versions, so this one starts again.")
        shutil.rmtree(resume, ignore_errors=True)
        resume.mkdir(parents=True, exist_ok=True)
        (resume / _CONDITIONS_FILE).write_text(json.dumps({"conditions": conditions, "batch_size": self.batch_size}))


def _conditions(task: Task) -> dict[str, object]:
    """All that decides the bytes."""
    context = task.context
    return {
        "source": context.plan.source.fingerprint,
        "assignment": task.contents.assignment.model_dump(mode="json"),
        "tokens": hashlib.sha256(task.tokens.numpy().tobytes()).hexdigest(),
        "device": torch.cuda.get_device_name() if task.device.type == "cuda" else f"cpu x {torch.get_num_threads()}",
        "versions": [__version__, *map(version, ("torch", "transformers", "llmcompressor"))],
    }


def _describe(tensor: torch.Tensor) -> Tensor:
    return Tensor(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), file="", start=0)


def _file_name(layer: int) -> str:
    return f"layer-{layer:04d}.safetensors"
