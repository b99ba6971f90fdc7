"""What a quantizer says that it did beyond plain GPTQ, which decides how far sound weights may have moved."""

from dataclasses import dataclass
from typing import Any

from app.core.model.anatomy import Linear
from app.core.schemes import Scheme

_OWN_OPTIONS = ("qep", "scale_search", "act_order")
# GPTQModel 7.6 has the last three. Its earlier releases called GPTAQ `v2`.
_CLIPPING = ("scale_search", "act_order", "mse")
_SHIFTING = ("qep", "gptaq", "foem", "v2")
_USUAL_ALPHA = 0.5


@dataclass(frozen=True)
class Recipe:
    options: tuple[str, ...] = ()
    alpha: float = 0  # The share of the inputs' drift that the weights were shifted to make up for.
    rounds: bool = False  # The weights were meant to be rounded to nearest, with no error compensation.

    @classmethod
    def declared_in(cls, config: dict[str, Any], scheme: Scheme, group: str | None = None) -> "Recipe":
        """Quantkiln may describe each config group apart. What stands at the top is about integers only."""
        meta = notes_in(config)
        own = meta["groups"].get(group) if isinstance(meta.get("groups"), dict) else None
        return cls.of(own if isinstance(own, dict) else meta if scheme.integer else {})

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Recipe":
        options = tuple(option for option in (*_SHIFTING, *_CLIPPING) if _is_on(settings.get(option)))
        if not set(options) & set(_SHIFTING):
            return cls(options, rounds=settings.get("algorithm") == "rtn")
        alpha = settings.get("qep_alpha")
        return cls(options, alpha if isinstance(alpha, int | float) and 0 < alpha <= 1 else _USUAL_ALPHA)

    def for_module(self, module: Linear) -> "Recipe":
        """Our QEP passes over `down_proj` and routed experts. Other quantizers' shifts reach every module."""
        ours = set(self.options) <= set(_OWN_OPTIONS)
        if ours and (module.expert is not None or module.name.endswith("down_proj")):
            return Recipe(tuple(option for option in self.options if option != "qep"), rounds=self.rounds)
        return self

    def __str__(self) -> str:
        names = [f"qep at {self.alpha:g}" if option == "qep" else option for option in self.options]
        return ", ".join(names) or ("plain rounding" if self.rounds else "plain GPTQ")


def notes_in(config: dict[str, Any]) -> dict[str, Any]:
    meta = config.get("meta")
    return meta if isinstance(meta, dict) else {}


def _is_on(value: object) -> bool:
    return value > 0 if isinstance(value, int | float) else isinstance(value, dict)
