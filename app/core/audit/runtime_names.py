"""The names by which vLLM looks modules up in a quantization config."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import re2

from app.core.families import family_of
from app.core.model.anatomy import Linear
from app.core.model.files import ModelFiles

_TEXT_ONLY = (("model.language_model.", "model."),)


@dataclass(frozen=True)
class RuntimeNames:
    prefixes: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, files: ModelFiles) -> "RuntimeNames":
        if "vision_config" not in files.config:
            return cls(_TEXT_ONLY)
        return cls(family_of(files.model_type).composite_names)

    def rename(self, name: str) -> str:
        """vLLM does this to module paths in a config, but not to regular expressions."""
        for old, new in self.prefixes:
            if name.startswith(old):
                return new + name.removeprefix(old)
        return name

    def module(self, linear: Linear) -> str:
        return self.rename(f"{linear.name}.")[:-1]

    def layer(self, linear: Linear) -> str:
        """The layer that holds the module: itself, its fused group, or all of a block's experts."""
        return self.rename(f"{linear.fused_name}.")[:-1]


@cache
def matcher(pattern: str) -> Callable[[str], object]:
    """`re.match`, in linear time wherever RE2 knows the syntax. Raises ValueError on a bad pattern."""
    try:
        fallback = re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"`{pattern}` is not a regular expression: {error}") from None
    options = re2.Options()
    options.log_errors = False
    try:
        match: Callable[[str], object] = re2.compile(pattern, options).match
    except re2.error:
        return fallback.match
    return match
