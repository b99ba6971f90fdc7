"""Checks of what a worker needs from its machine. `quantkiln doctor` runs this with the pools, and reads JSON lines."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata

from app.core.checks import Caution, Check, run_check
from app.core.errors import QuantkilnError
from app.core.hardware import Stage
from app.core.sandbox import require_sandbox
from app.core.text import format_bytes
from app.settings import Settings, load_settings
from workers.runtime.environment import step_environment
from workers.runtime.machine import find_gpus
from workers.runtime.vllm import find_vllm, vllm_versions

_PACKAGES = {
    Stage.QUANTIZE: ("torch", "transformers", "gptqmodel", "llmcompressor", "datasets"),
    Stage.VERIFY: ("torch", "transformers", "compressed-tensors"),
}


def check_machine(settings: Settings, pools: list[Stage]) -> Iterator[Check]:
    yield run_check("gpus", lambda: _gpus(settings), "Check the NVIDIA driver with `nvidia-smi`.")
    yield run_check("compiler", _compiler)
    if Stage.QUANTIZE in pools:
        yield run_check("quantize_packages", lambda: _packages(Stage.QUANTIZE))
    if Stage.VERIFY in pools:
        yield run_check("verify_packages", lambda: _packages(Stage.VERIFY))
        yield run_check("vllm", lambda: _vllm(settings))
        yield run_check("sandbox", _sandbox)


def _gpus(settings: Settings) -> str:
    if not (gpus := find_gpus()):
        raise Caution("No NVIDIA GPU was found, so jobs run on the CPU.", "That suits only small models.")
    probe = [sys.executable, "-P", "-c", "import torch; torch.ones(1, device='cuda').sum().item()"]
    result = subprocess.run(probe, capture_output=True, text=True, timeout=300, env=step_environment(settings))
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2]
        hint = "Install a CUDA build of torch that this driver supports."
        raise QuantkilnError("gpu_unusable", f"torch cannot use the {gpus[0].name}: {reason}", hint)
    return ", ".join(f"{gpu.name} ({format_bytes(gpu.memory_bytes)})" for gpu in gpus)


def _compiler() -> str:
    if found := shutil.which(os.environ.get("CXX", "c++")):
        return found
    raise Caution("There is no C++ compiler, and the libraries compile kernels on first use.", "Install g++.")


def _packages(pool: Stage) -> str:
    try:
        return ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES[pool])
    except metadata.PackageNotFoundError as error:
        hint = f"Install Quantkiln with its `{pool}` extra."
        raise QuantkilnError("missing_dependency", f"{error.name} is not installed.", hint) from None


def _vllm(settings: Settings) -> str:
    if not (command := find_vllm(settings)):
        hint = "Install vLLM in an environment of its own, and point QUANTKILN_VLLM at its `vllm`."
        raise Caution("There is no vLLM, so checkpoints are verified in transformers and not benchmarked.", hint)
    if (version := vllm_versions(command, settings)["vllm"]) == "unknown":
        raise Caution(f"{command[0]} does not tell its version.", "Run it with --version to see whether it works.")
    return f"vLLM {version}, at {command[0]}"


def _sandbox() -> str:
    try:
        require_sandbox()
    except QuantkilnError as error:
        raise Caution(error.problem.message, error.problem.hint) from None
    return "bubblewrap starts, and its limits hold."


if __name__ == "__main__":
    for check in check_machine(load_settings(), [Stage(name) for name in sys.argv[1:]]):
        print(check.model_dump_json(), flush=True)
