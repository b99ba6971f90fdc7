"""The spec, and how it is read."""

from app.core.spec.job import Spec
from app.core.spec.parsing import parse_spec
from app.core.spec.recipe import Gptq, Nvfp4

__all__ = ["Gptq", "Nvfp4", "Spec", "parse_spec"]
