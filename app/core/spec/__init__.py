"""The spec, and how it is read."""

from app.core.schemes.gptq import Gptq
from app.core.schemes.nvfp4 import Nvfp4
from app.core.spec.job import Spec
from app.core.spec.parsing import parse_spec

__all__ = ["Gptq", "Nvfp4", "Spec", "parse_spec"]
