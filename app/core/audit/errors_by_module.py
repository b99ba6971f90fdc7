"""Error figures in the shapes that the report keeps."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from app.core.audit.quantized import Result
from app.core.audit.report import LayerError

_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,5})\.(.*)")


def _figure(error: float) -> float | None:
    return float(f"{error:.3g}") if math.isfinite(error) else None


def overall_error(results: Sequence[Result]) -> float | None:
    weights = sum(result.squared_weights for result in results)
    return _figure(math.sqrt(sum(result.squared_error for result in results) / (weights or 1))) if results else None


def layer_errors(results: Sequence[Result]) -> list[LayerError]:
    layers: dict[int, list[Result]] = defaultdict(list)
    for result in results:
        if (layer := result.packed.module.source.layer) is not None and math.isfinite(result.error):
            layers[layer].append(result)
    rows = []
    for layer, members in sorted(layers.items()):
        worst = max(members, key=lambda result: result.error)
        rows.append(
            LayerError(
                layer=layer,
                modules=len(members),
                error=overall_error(members) or 0,
                worst_error=_figure(worst.error) or 0,
                worst_module=worst.packed.module.source.name,
            )
        )
    return rows


def module_errors(results: Sequence[Result]) -> dict[str, float | list[float | None] | None]:
    errors: dict[str, float | list[float | None] | None] = {}
    experts: dict[str, dict[int, float | None]] = defaultdict(dict)
    for result in results:
        name = result.packed.module.source.name
        if expert := _EXPERT.fullmatch(name):
            experts[f"{expert[1]}.*.{expert[3]}"][int(expert[2])] = _figure(result.error)
        else:
            errors[name] = _figure(result.error)
    for name, by_index in experts.items():
        errors[name] = [by_index.get(index) for index in range(max(by_index) + 1)]
    return errors
