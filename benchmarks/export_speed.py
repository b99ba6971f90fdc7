"""The export's time against `cp` of its result, and its peak memory.

python -m benchmarks.export_speed WORK_FOLDER

The model is eight layers at Qwen3.6-27B's widths, of random bytes, saved as `full_wrapper`. It takes 25 GB of disk.
"""

import json
import math
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from app.core.model.headers import Tensor, encode_header
from tests.support.shapes import decoder_shapes, gptq_shapes, shaped_model
from tests.support.steps import Build
from workers.steps.catalog import EXPORT, FETCH

SIZES = {"hidden": 5120, "inner": 17_408, "layers": 8}
TABLES = {"model.embed_tokens.weight": [248_320, 5120], "lm_head.weight": [248_320, 5120]}
ROUNDS = 3


def fill(path: Path, shapes: dict[str, tuple[str, list[int]]]) -> None:
    """Real blocks, since `cp` skips holes."""
    tensors = {name: Tensor(dtype, tuple(shape), path.name, 0) for name, (dtype, shape) in shapes.items()}
    size, block = sum(tensor.nbytes for tensor in tensors.values()), os.urandom(2**24)
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(encode_header(tensors.items()))
        for index in range(math.ceil(size / len(block))):
            file.write(block[: size - index * len(block)])


def main(work: Path) -> None:
    source = Path(shaped_model(work / "source", "qwen3_5_text", **SIZES))
    shapes = decoder_shapes(**SIZES) | TABLES
    fill(source / "model.safetensors", {name: ("BF16", shape) for name, shape in shapes.items()})
    build = Build.of({"model": str(source), "save_format": "full_wrapper"}, work / "job").run(FETCH)
    fill(work / "packed.safetensors", gptq_shapes(build, "model."))
    exports, copies = [], []
    for _ in range(ROUNDS):
        build.workspace.packed.mkdir()
        os.link(work / "packed.safetensors", build.workspace.packed / "model.safetensors")
        os.sync()
        started = time.monotonic()
        build.run(EXPORT)
        exports.append(time.monotonic() - started)
        os.sync()
        started = time.monotonic()
        subprocess.run(["cp", "-r", build.workspace.checkpoint, work / "copy"], check=True)
        copies.append(time.monotonic() - started)
        for folder in (build.workspace.checkpoint, work / "copy"):
            shutil.rmtree(folder)
    result = {
        "bytes": build.reports["export"]["bytes"],
        "export_seconds": [round(seconds, 2) for seconds in exports],
        "cp_seconds": [round(seconds, 2) for seconds in copies],
        "speed_against_cp": round(statistics.median(copies) / statistics.median(exports), 2),
        "peak_memory_mb": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 // 10**6,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
