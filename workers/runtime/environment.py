"""What a step is told of the worker's environment: an allow-list, and only its own secrets."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase

from app.core.hardware import Gpu
from app.core.processes import with_import_path
from app.core.redaction import is_secret_name
from app.core.sandbox import BWRAP_VARIABLE
from app.core.spec.publish import PUBLISH_TOKEN_VARIABLE
from app.settings import Settings, reveal

_ALLOWED = (
    "PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_*", "TZ", "XDG_*", "PYTHONPATH", "PYTHONPYCACHEPREFIX",
    "PYTHONDONTWRITEBYTECODE", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "CC", "CXX", "MAX_JOBS",
    "OMP_*", "GOMP_*", "MKL_*", "OPENBLAS_*", "TOKENIZERS_*", "HF_*", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_*",
    "SSL_CERT_*", "*_CA_BUNDLE", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy",
    "all_proxy", "no_proxy", "CUDA*", "NVIDIA_*", "NCCL_*", "TORCH*", "PYTORCH_*", "TRITON_*", "VLLM_*", "FLASHINFER_*",
    "GPTQMODEL_*", "HUMANEVAL_OVERRIDE_PATH", "MBPP_OVERRIDE_PATH", BWRAP_VARIABLE,
)  # fmt: skip


def secrets_of(settings: Settings) -> dict[str, str]:
    known = {"HF_TOKEN": settings.hf_token, PUBLISH_TOKEN_VARIABLE: settings.publish_token}
    return {name: value for name, secret in known.items() if (value := reveal(secret))}


def plain_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _is_allowed(name) and not is_secret_name(name)}


def step_environment(settings: Settings, secrets: Sequence[str] = ()) -> dict[str, str]:
    environment = plain_environment() | {name: os.environ[name] for name in settings.step_env if name in os.environ}
    environment |= {name: value for name, value in secrets_of(settings).items() if name in secrets}
    return with_import_path(environment) | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "NO_COLOR": "1"}


def device_environment(gpus: Sequence[Gpu]) -> dict[str, str]:
    if gpus:
        # Indices, because vLLM and GPTQModel read them as integers. The order makes them nvidia-smi's.
        return {"CUDA_VISIBLE_DEVICES": ",".join(str(gpu.index) for gpu in gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    # An empty string would make vLLM 0.32 expect a GPU to appear later, and launch Triton kernels.
    variables = {"CUDA_VISIBLE_DEVICES": "-1"}
    # Both pools share the cores, and OpenMP's long busy wait makes two steps at once several times slower.
    if not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys():
        variables["GOMP_SPINCOUNT"] = "1000"
    return variables


def _is_allowed(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _ALLOWED)
