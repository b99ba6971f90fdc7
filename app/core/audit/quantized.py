"""Reads one quantized module in full: every scale, zero point and weight."""

import math
from dataclasses import dataclass

import numpy as np

from app.core.audit.damage import Inspector, PlainInspector
from app.core.audit.decoder import Decoder, Panel
from app.core.audit.findings import Findings
from app.core.audit.measure import SMALLEST_STEP, Meter, Sums
from app.core.audit.modules import QuantizedModule
from app.core.audit.moved import MovedInspector
from app.core.audit.recipe import Recipe
from app.core.audit.smoothing import Smoothing
from app.core.model.weights import Array, Weights

_F16_MAX = 65504


@dataclass(frozen=True, slots=True)
class Result:
    packed: QuantizedModule
    squared_error: float
    squared_weights: float
    slope: float
    rounded: bool
    recipe: Recipe  # The module was judged by the limits of this recipe.
    global_scale: float | None
    input_scale: float | None

    @property
    def error(self) -> float:
        return math.sqrt(self.squared_error / (self.squared_weights or 1))


def check_module(
    packed: QuantizedModule, smoothing: Smoothing, checkpoint: Weights, source: Weights, findings: Findings
) -> Result:
    recipe = packed.recipe.for_module(packed.module.source)
    decoder = Decoder(packed, checkpoint)
    _check_constants(packed, decoder, findings)
    meter = Meter(decoder, source, smoothing, packed.module.source, _column_order(packed, decoder, findings))
    inspector: Inspector | None = None
    rounded = asymmetric = False
    # NaN and overflow are among the things looked for.
    with np.errstate(all="ignore"):
        for panel in decoder.panels():
            if inspector is None:
                rounded = meter.is_rounded_to_nearest(panel)
                inspector = (
                    MovedInspector(decoder, meter, recipe.alpha) if recipe.options else PlainInspector(decoder, rounded)
                )
            sums = meter.measure(panel)
            inspector.add(panel, sums)
            _check_scales(packed, decoder, panel, sums, findings)
            asymmetric |= panel.zeros is not None
        assert inspector is not None
        input_scale = decoder.scalar(packed.scheme.input_part) if packed.scheme.input_part else None
        result = Result(
            packed,
            inspector.squared_error,
            inspector.squared_weights,
            inspector.slope(),
            rounded,
            recipe,
            decoder.global_scale,
            input_scale,
        )
        _report_damage(result, inspector, findings)
    if "qzeros" in packed.parts and asymmetric == packed.scheme.symmetric:
        summary = "The config says symmetric, but zero points are off the middle level, which vLLM assumes"
        summary = summary if asymmetric else "The config says asymmetric, but every zero point is the middle level"
        findings.add_tensor("invalid_zero_point", summary, packed.name("qzeros"))
    return result


def _check_constants(packed: QuantizedModule, decoder: Decoder, findings: Findings) -> None:
    shape = decoder.vector("weight_shape")
    if shape is not None and shape.tolist() != [decoder.rows, decoder.columns]:
        detail = f"{shape.tolist()}, not {[decoder.rows, decoder.columns]}"
        findings.add_tensor("tensor_layout", "Recorded shapes are wrong", packed.name("weight_shape"), detail)
    if decoder.global_scale is not None and not 0 < decoder.global_scale < math.inf:
        name, detail = packed.name("weight_global_scale"), f"{decoder.global_scale:g}"
        findings.add_tensor("invalid_scale", "Global scales are not positive and finite", name, detail)


def _column_order(packed: QuantizedModule, decoder: Decoder, findings: Findings) -> Array | None:
    """What sorts the columns into their groups, unless they already are."""
    part = "g_idx" if "g_idx" in packed.parts else "weight_g_idx"
    index = decoder.vector(part)
    if index is None:
        return None
    in_order = np.arange(decoder.columns) // decoder.group_size
    if np.array_equal(index, in_order):
        if packed.scheme.reordered and decoder.groups > 1:
            summary = "The config asks for activation ordering, which vLLM refuses, but the columns are in order"
            findings.add_tensor("invalid_group_index", summary, packed.name(part))
        return None
    order = np.argsort(index, kind="stable")
    if not np.array_equal(index[order], in_order):
        findings.add_tensor("invalid_group_index", "Group indexes do not make groups of equal size", packed.name(part))
        return None
    if not packed.scheme.reordered:
        summary = "Columns are reordered though desc_act is off, and vLLM will ignore the order"
        findings.add_tensor("invalid_group_index", summary, packed.name(part))
    return order


def _check_scales(packed: QuantizedModule, decoder: Decoder, panel: Panel, sums: Sums, findings: Findings) -> None:
    scales = panel.scales
    if scales.min() > 1e-12 and scales.max() <= _F16_MAX:
        return
    live = sums.groups[1] > decoder.group_size * SMALLEST_STEP**2
    negative = "negative_scale" if packed.scheme.integer else "invalid_scale"
    for code, summary, wrong in (
        ("invalid_scale", "Scales are NaN or infinite", ~np.isfinite(scales)),
        ("invalid_scale", "Scales overflow float16", np.isfinite(scales) & (np.abs(scales) > _F16_MAX)),
        ("invalid_scale", "Scales are zero, or nearly, where the weights are not", live & (np.abs(scales) <= 1e-12)),
        (negative, "Scales are negative", scales < 0),
    ):
        if wrong.any():
            row, group = np.argwhere(wrong)[0]
            detail = f"{wrong.sum()} from row {panel.first_row + row}, group {group}"
            findings.add_tensor(code, summary, packed.name(packed.scheme.scales_part), detail)


def _report_damage(result: Result, inspector: Inspector, findings: Findings) -> None:
    name = result.packed.name(result.packed.scheme.codes_part)
    if not result.squared_weights and not result.squared_error:
        return  # The source is all zeros, which have no slope to judge by, and so is the checkpoint.
    if not result.squared_weights or inspector.differs_as_a_whole():
        detail = f"error {result.error:.3g}, slope {inspector.slope():.3g}"
        findings.add_tensor("weights_differ", "Modules do not decode to the source's weights", name, detail)
    elif (damage := inspector.damage()) and not damage.certain:
        summary = f"{damage.what} are further from the source's than the recipe usually moves them"
        findings.add_tensor("weights_doubtful", summary, name, damage.where)
    elif damage:
        findings.add_tensor("weights_damaged", f"{damage.what} do not decode to the source's", name, damage.where)
    elif len(dead := inspector.dead_columns()):
        findings.add_tensor("dead_columns", "Columns are zeroed", name, f"{len(dead)} from column {dead[0]}")
