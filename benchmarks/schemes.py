"""Take models through the whole service in every scheme, and print what vLLM's verification found.

python -m benchmarks.schemes WORK_FOLDER MODEL... [--only gptq,fp8] [--jobs 8]

Each job has an embedded service of its own and a small share of the GPU, so that several can boot at once.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

RECIPES: dict[str, dict[str, Any]] = {
    "gptq": {"method": "gptq"},
    "nvfp4": {"method": "nvfp4"},
    "fp8": {"method": "fp8"},
    "mixed": {"method": "nvfp4", "rules": [{"match": ["self_attn", "lm_head"], "method": "fp8"}], "kv_cache": "fp8"},
    "fp8-block": {"method": {"type": "fp8", "granularity": "block"}},
    "int8": {"method": "int8"},
    "asymmetric": {"method": {"type": "gptq", "symmetric": False}},
    "awq": {"method": "awq"},
    "nvfp4-weights": {"method": {"type": "nvfp4", "activations": False, "algorithm": "gptq"}},
    "mxfp4": {"method": "mxfp4"},
}
SMALL_SHARE = {"gpu_memory_utilization": 0.03, "kv_cache_memory_bytes": 2**29, "max_num_seqs": 8, "max_model_len": 2048}
SHOWN = (
    "kl_divergence",
    "perplexity_ratio",
    "top1_agreement",
    "verified",
    "kernel",
    "kv_cache_dtype",
    "engine_version",
)


def run(model: str, recipe: str, options: argparse.Namespace) -> None:
    folder = options.work / f"{Path(model).name}-{recipe}"
    folder.mkdir(parents=True)
    serve = SMALL_SHARE | {"enforce_eager": not options.graphs}
    spec = {"model": model, **RECIPES[recipe], "serve": serve, "benchmark": None, **json.loads(options.spec)}
    (folder / "spec.json").write_text(json.dumps(spec))
    own = {"QUANTKILN_HOME": str(folder / "home"), "QUANTKILN_LOCK_DIR": str(folder / "locks")}
    command = [sys.executable, "-m", "app.cli", "run", folder / "spec.json", "--output", folder / "out", "--json"]
    with (folder / "job.json").open("w") as output, (folder / "log.txt").open("w") as log:
        subprocess.run(command, env=os.environ | own, stdout=output, stderr=log, check=False)
    job = json.loads((folder / "job.json").read_text() or "{}")
    reports = job.get("reports", {})
    row = {"model": Path(model).name, "recipe": recipe, "status": job.get("status", "refused")}
    row |= {name: reports.get("verification", {}).get(name) for name in SHOWN}
    row |= {"bytes": reports.get("audit", {}).get("checkpoint_bytes"), "error": job.get("error") or job.get("message")}
    print(json.dumps({name: value for name, value in row.items() if value is not None}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--only", default=",".join(RECIPES), help="The recipes to run, with commas between.")
    parser.add_argument("--jobs", type=int, default=1, help="How many jobs run at once.")
    parser.add_argument("--graphs", action="store_true", help="Serve with compilation and CUDA graphs.")
    parser.add_argument("--spec", default="{}", help="More fields for every spec, as JSON.")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda job: run(*job, options), product(options.models, options.only.split(","))))


if __name__ == "__main__":
    main()
