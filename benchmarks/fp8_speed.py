"""An FP8 build against `cp` of its source, on random weights at the true widths of a 30B mixture of experts.

python -m benchmarks.fp8_speed WORK_FOLDER [--layers 49]
"""

import argparse
import json
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import build, prepare
from benchmarks.random_models import FULL_DEPTH, config_of, write_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--layers", type=int, default=FULL_DEPTH["moe"])
    options = parser.parse_args()
    source = write_model(config_of("moe", options.layers), options.work / "source")
    started = time.monotonic()
    subprocess.run(["cp", "-r", "--reflink=never", source, options.work / "copy"], check=True)
    print(json.dumps({"cp_seconds": round(time.monotonic() - started, 1)}), flush=True)
    shutil.rmtree(options.work / "copy")
    for granularity in ("channel", "block"):
        spec = {"model": str(source), "method": {"type": "fp8", "granularity": granularity}}
        context = prepare(spec, np.zeros((1, 16), np.int32), options.work / "build")
        seconds = round(build(context), 1)
        steps = {name: context.reports[name]["seconds"] for name in ("quantization", "export")}
        row = {"granularity": granularity, "source_bytes": context.plan.source.bytes, "seconds": seconds, **steps}
        print(json.dumps(row), flush=True)
    shutil.rmtree(options.work / "build")
    shutil.rmtree(source)


if __name__ == "__main__":
    main()
