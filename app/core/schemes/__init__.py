"""How quantized modules are stored and run, and the methods by which a spec asks for them.

Each file here names its own `SCHEMES` and `METHODS`. The stream backend's codec for a scheme has the same file name.
"""

import operator
from functools import reduce
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field

from app.core.folders import gather
from app.core.schemes.method import Algorithm, Method, Situation, Treatment
from app.core.schemes.scheme import Scheme

DEFAULT_METHOD = "gptq"

SCHEMES: dict[str, type[Scheme]] = {scheme.format: scheme for scheme in gather(__name__, "SCHEMES")}
METHODS: dict[str, type[Method]] = {method.kind(): method for method in gather(__name__, "METHODS")}


def _spelled_out(method: Any) -> Any:
    """A method may be given by its type alone, in any case, or without its type."""
    if isinstance(method, str):
        method = {"type": method}
    if not isinstance(method, dict):
        return method
    kind = method.get("type", DEFAULT_METHOD)
    return {**method, "type": kind.lower() if isinstance(kind, str) else kind}


if TYPE_CHECKING:
    AnyMethod = Method
else:
    AnyMethod = Annotated[
        reduce(operator.or_, METHODS.values()), Field(discriminator="type"), BeforeValidator(_spelled_out)
    ]

__all__ = ["METHODS", "SCHEMES", "Algorithm", "AnyMethod", "Method", "Scheme", "Situation", "Treatment"]
