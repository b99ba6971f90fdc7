"""What a step is told of the worker's environment: an allow-list, and only its own secrets."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from app.core.processes import with_import_path
from app.settings import Settings, reveal

_ALLOWED = (
    "PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_*", "TZ", "XDG_*", "PYTHONPATH", "PYTHONPYCACHEPREFIX",
    "PYTHONDONTWRITEBYTECODE", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "CC", "CXX", "MAX_JOBS",
    "OMP_*", "MKL_*", "OPENBLAS_*", "TOKENIZERS_*", "HF_*", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_*",
    "SSL_CERT_*", "*_CA_BUNDLE", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy",
    "all_proxy", "no_proxy", "CUDA*", "NVIDIA_*", "NCCL_*", "TORCH*", "PYTORCH_*", "TRITON_*", "VLLM_*", "FLASHINFER_*",
    "GPTQMODEL_*", "HUMANEVAL_OVERRIDE_PATH", "MBPP_OVERRIDE_PATH", "QUANTKILN_BWRAP",
)  # fmt: skip
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|KEY)(_|$)")


def secrets_of(settings: Settings) -> dict[str, str]:
    known = {"HF_TOKEN": settings.hf_token, "QUANTKILN_PUBLISH_TOKEN": settings.publish_token}
    return {name: value for name, secret in known.items() if (value := reveal(secret))}


def step_environment(settings: Settings, secrets: Sequence[str] = ()) -> dict[str, str]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in settings.step_env or (_is_allowed(name) and not _SECRET_NAME.search(name))
    }
    environment |= {name: value for name, value in secrets_of(settings).items() if name in secrets}
    return with_import_path(environment) | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "NO_COLOR": "1"}


def _is_allowed(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _ALLOWED)
