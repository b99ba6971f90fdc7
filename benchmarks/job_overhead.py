"""What the service adds to a job: GPTQ through llm-compressor, against the same call in a bare script.

    python -m benchmarks.job_overhead [--samples 64] [--together]

The job is timed from its submission to its end, less its audit, with verification off.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from tests.support.deployment import FINAL, Deployment

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 256

BARE_SCRIPT = """
import sys, torch, transformers
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from pydoc_data.topics import topics
from torch.utils.data import DataLoader

source, output, samples, length = *sys.argv[1:3], *map(int, sys.argv[3:])
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
tokens = tokenizer("".join(topics.values()), return_tensors="pt").input_ids[0, : samples * length].view(samples, -1)
batch_size = samples if torch.cuda.is_available() else 2048 // length
batches = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in tokens.split(batch_size)]
scheme = preset_name_to_scheme("W4A16", ["Linear"])
scheme.weights.group_size = 64
recipe = GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])
oneshot(model=model, processor=tokenizer, dataset=DataLoader(batches, batch_size=None), recipe=recipe,
        pipeline="sequential", propagate_error=True)
model.save_pretrained(output, save_compressed=True)
tokenizer.save_pretrained(output)
"""


def cpu_seconds(*processes: psutil.Process) -> float:
    """With that of their children that have ended."""
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def bare_seconds(source: str, folder: Path, samples: int) -> tuple[float, float]:
    started, cpu_before = time.perf_counter(), sum(psutil.Process().cpu_times()[2:4])
    command = [sys.executable, "-c", BARE_SCRIPT, source, str(folder / "bare"), str(samples), str(LENGTH)]
    # In a session of its own, as steps are: Linux shares the CPU out by session.
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, start_new_session=True)
    if done.returncode:
        raise SystemExit(done.stderr[-2000:])
    return time.perf_counter() - started, sum(psutil.Process().cpu_times()[2:4]) - cpu_before


def job_seconds(site: Deployment, source: str, samples: int) -> tuple[float, dict[str, float]]:
    job_id = site.submit(
        model=source,
        backend="llmcompressor",
        method={"group_size": 64},
        calibration={"samples": samples, "max_length": LENGTH},
        verify=None,
    )
    while (job := site.job(job_id))["status"] not in FINAL:
        time.sleep(2)
    if job["error"]:
        raise SystemExit(job["error"])
    steps = {step["name"]: step["seconds"] for step in job["stages"][0]["steps"]}
    took = datetime.fromisoformat(job["finished_at"]) - datetime.fromisoformat(job["created_at"])
    return took.total_seconds() - steps["audit"], steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--together", action="store_true", help="Run both at once, so that both meet the same load.")
    options = parser.parse_args()
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    roots = Path(source).parents[1]
    with tempfile.TemporaryDirectory() as folder, Deployment(Path(folder), QUANTKILN_LOCAL_ROOTS=roots) as site:
        service = [psutil.Process(p.pid) for p in (site.start_api(), site.start_worker("quantize", real_steps=True))]
        cpu_before = cpu_seconds(*service)
        with ThreadPoolExecutor(2 if options.together else 1) as pool:
            job = pool.submit(lambda: (*job_seconds(site, source, options.samples), cpu_seconds(*service)))
            bare = pool.submit(bare_seconds, source, Path(folder), options.samples)
        (seconds, steps, cpu), (bare_wall, bare_cpu) = job.result(), bare.result()
        cpu -= cpu_before
        print("steps:", ", ".join(f"{name} {took:.1f} s" for name, took in steps.items()))
        print(f"wall: bare script {bare_wall:.1f} s, job {seconds:.1f} s: {seconds / bare_wall - 1:+.1%}")
        print(f"CPU, audit and API included: bare script {bare_cpu:.1f} s, job {cpu:.1f} s: {cpu / bare_cpu - 1:+.1%}")
        print(f"outside the quantize step: {seconds - steps['quantize']:.1f} s; load {psutil.getloadavg()[1]:.1f}")


if __name__ == "__main__":
    main()
