"""Finding out what this machine has."""

import csv
import logging
import os
import platform
import shutil
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from app import __version__
from app.core.errors import QuantkilnError
from app.core.hardware import Gpu, Stage, WorkerFacts
from app.core.sandbox import sandbox_available
from app.settings import Settings
from workers.runtime.environment import plain_environment
from workers.runtime.scratch import free_disk
from workers.runtime.vllm import vllm_versions

_PACKAGES = ("torch", "transformers", "gptqmodel", "llmcompressor", "compressed-tensors")
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

log = logging.getLogger(__name__)


def describe_machine(settings: Settings, pool: Stage, vllm: list[str] | None) -> WorkerFacts:
    # Python counts because `builtin:python` reads the interpreter's own library.
    versions = {"quantkiln": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    verifies = pool is Stage.VERIFY
    return WorkerFacts(
        pool=pool,
        gpus=find_gpus(),
        ram_bytes=_ram_bytes(),
        disk_bytes=free_disk(settings.scratch),
        versions=versions | (vllm_versions(vllm, settings) if verifies and vllm else {}),
        sandbox=verifies and sandbox_available(),
        can_publish=verifies and settings.publish_token is not None,
    )


def find_gpus() -> list[Gpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves, with indices as nvidia-smi counts them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True, env=plain_environment())
        rows = answer.stdout.splitlines()
        gpus = [_gpu(*row) for row in csv.reader(rows, skipinitialspace=True) if row]
    except (OSError, subprocess.SubprocessError, ValueError, TypeError) as error:
        log.warning("nvidia-smi failed, so this worker uses no GPU: %s", error)
        return []
    if visible is None:
        return gpus
    names = [name.strip() for name in visible.split(",")]
    chosen = [gpu for gpu in gpus if any(n == str(gpu.index) or (n and gpu.uuid.startswith(n)) for n in names)]
    if len(chosen) != len(names):
        message = f"CUDA_VISIBLE_DEVICES is {visible}, and nvidia-smi does not list all of those."
        raise QuantkilnError("invalid_setting", message, "Name whole GPUs, by index or UUID.")
    return chosen


def _gpu(index: str, uuid: str, name: str, mebibytes: str, capability: str) -> Gpu:
    unified = not mebibytes.isdecimal()  # Such GPUs report [N/A].
    return Gpu(
        index=int(index),
        uuid=uuid,
        name=name,
        memory_bytes=_ram_bytes() if unified else int(mebibytes) * 2**20,
        compute_capability=capability,
        unified_memory=unified,
    )


def _ram_bytes() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # No such file, or "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)
