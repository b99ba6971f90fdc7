"""Put questions to the makers' vLLM, in the version that Quantkiln installs, on a machine with no GPU.

Each call starts one process in vLLM's environment, which spends most of its time on imports. So ask everything at once.
"""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
ENVIRONMENT = ROOT / ".venv-vllm"
UNQUANTIZED = "unquantized"


@dataclass(frozen=True)
class Loaded:
    """What vLLM made of a checkpoint. After an error, the fields hold what was known by then."""

    error: str | None = None
    traceback: str | None = None
    max_model_len: int | None = None
    kv_cache_dtype: str | None = None
    schemes: dict[str, str] = field(default_factory=dict)
    """The class of each linear layer's, expert layer's and head's scheme or method, by vLLM's name for the layer."""
    kernels: dict[str, str] = field(default_factory=dict)
    """The kernel that vLLM chose for each quantized layer, with Humming, FlashInfer and DeepGEMM out of reach."""
    kv_scales: dict[str, list[float]] = field(default_factory=dict)
    """The key and value scales of each attention layer."""
    untracked: list[str] = field(default_factory=list)
    """The parameters that weight tracking called missing. They are the `error`, but the load goes on."""
    unfilled: list[str] = field(default_factory=list)
    """Parameters with a row that nothing was loaded into. Weight tracking overlooks the loss of a single expert."""
    unplaced: list[str] = field(default_factory=list)
    """The checkpoint's tensors whose values are in no parameter of their layer."""


def load_in_vllm(checkpoints, capability=(9, 0)):
    """Takes `{name: (folder, flags of vllm serve)}` and returns `{name: Loaded}`. Weight tracking is always on."""
    questions = {name: ("load", folder, flags) for name, (folder, flags) in checkpoints.items()}
    return {name: Loaded(**answer) for name, answer in _ask(questions, capability).items()}


def configure_in_vllm(folders, capability=(9, 0)):
    """Like `load_in_vllm`, for folders without weights. Only `error`, `max_model_len` and `kv_cache_dtype` are set."""
    questions = {name: ("configure", folder, flags) for name, (folder, flags) in folders.items()}
    return {name: Loaded(**answer) for name, answer in _ask(questions, capability).items()}


def refusals_of(commands, requests):
    """Why vLLM refuses each of `{name: words after vllm}` and `{name: (route, body)}`, or None where it accepts."""
    questions = {name: ("command", words) for name, words in commands.items()}
    questions |= {name: ("request", route, body) for name, (route, body) in requests.items()}
    return {name: answer.get("error") for name, answer in _ask(questions, (9, 0)).items()}


def require_vllm():
    """For a fixture to call before it spends time on building checkpoints."""
    if not any(ENVIRONMENT.glob("lib/*/site-packages/vllm")):
        reason = f"{ENVIRONMENT.name} has no vLLM; `make test` installs it."
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def _ask(questions, capability):
    require_vllm()
    # A developer's settings must not change the answers, nor keep Python from caching vLLM's bytecode.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("VLLM_", "PYTHON"))}
    environment = inherited | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "VLLM_CACHE_ROOT": str(ROOT / ".tools" / "vllm-installed-cache"),
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    with tempfile.TemporaryDirectory() as scratch:
        asked, answered = Path(scratch, "questions.json"), Path(scratch, "answers.json")
        asked.write_text(json.dumps({"capability": capability, "questions": list(questions.values())}, default=str))
        command = [ENVIRONMENT / "bin" / "python", Path(__file__).with_name("inside"), asked, answered]
        process = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True, check=False)
        assert answered.exists(), f"vLLM's process gave no answer:\n{process.stdout[-2000:]}\n{process.stderr[-4000:]}"
        return dict(zip(questions, json.loads(answered.read_text()), strict=True))
