"""Scales that can only be judged beside those of other modules."""

import re
import statistics
from collections import defaultdict

from app.core.audit.findings import Findings
from app.core.audit.measure import Grid
from app.core.audit.moved import Slopes
from app.core.audit.quantized import Result

# The largest activation that a scale implies. Real models stay within 0.01 to 300,000.
ACTIVATION_RANGE = (1e-4, 1e6)
# These are multiples of the median of the same projection elsewhere. A few layers do see massive activations.
PEER_RANGE = (1 / 300, 3e4)
_FEWEST_FAR_MODULES = 4
_GLOBAL_TOP = 448 * 6  # A global scale maps the largest input to the largest FP8 scale times the largest FP4 value.
_NUMBER = re.compile(r"\.\d+\.")


def check_peers(results: list[Result], findings: Findings) -> None:
    siblings: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        siblings[result.packed.module.saved.matrix_name].append(result)
    for members in siblings.values():
        _check_siblings(members, findings)
    _check_input_scales([result for result in results if result.input_scale is not None], findings)
    _check_slopes([result for result in results if result.recipe.options], findings)


def _check_slopes(moved: list[Result], findings: Findings) -> None:
    """A recipe may shrink or swell the odd module, but never half of them."""
    far = []
    for result in moved:
        lowest, highest = Slopes.of(result.recipe.alpha).usual_module
        if result.slope < lowest or result.slope > highest:
            far.append(result)
    if len(far) >= max(len(moved) / 2, _FEWEST_FAR_MODULES):
        for result in far:
            name, detail = result.packed.name(result.packed.scheme.codes_part), f"slope {result.slope:.3g}"
            findings.add_tensor("weights_differ", "Most modules are scaled unlike the source's", name, detail)


def _check_siblings(members: list[Result], findings: Findings) -> None:
    weights = [member.global_scale for member in members if member.global_scale]
    if weights and max(weights) > min(weights) * (1 + 1e-5):
        for member in members:
            summary = "Global scales differ within a fused layer, and vLLM will use one for all"
            name = member.packed.name("weight_global_scale")
            findings.add_tensor("fused_mismatch", summary, name, f"{member.global_scale or 0:g}")
    inputs = [member.input_scale for member in members if member.input_scale]
    if inputs and max(inputs) > min(inputs) * 1.05:
        for member in members:
            summary = "Modules with the same input have different input scales"
            findings.add_tensor("invalid_input_scale", summary, _input_name(member), f"{member.input_scale or 0:g}")


def _check_input_scales(results: list[Result], findings: Findings) -> None:
    peers: dict[str, dict[str, float]] = defaultdict(dict)
    for result in results:
        scale, scheme, name = result.input_scale or 0.0, result.packed.scheme, _input_name(result)
        largest = _GLOBAL_TOP / scale if scale and scheme.inputs == "global" else scale * Grid.of(scheme).top
        if scheme.inputs == "global" and scale == 1:
            # compressed-tensors 0.20 writes this for a module that saw no token.
            findings.add_tensor("invalid_input_scale", "Input scales are exactly 1, so were never calibrated", name)
        elif not ACTIVATION_RANGE[0] <= largest <= ACTIVATION_RANGE[1]:
            findings.add_tensor("invalid_input_scale", "Input scales fit no real activation", name, f"{scale:g}")
        else:
            peers[_NUMBER.sub(".", name)][name] = largest
    for members in peers.values():
        usual = statistics.median(members.values())
        for name, largest in members.items():
            if not PEER_RANGE[0] <= largest / usual <= PEER_RANGE[1]:
                detail = f"activations up to {largest:.3g}, against {usual:.3g}"
                findings.add_tensor("invalid_input_scale", "Input scales are far from their peers'", name, detail)


def _input_name(result: Result) -> str:
    return result.packed.name(str(result.packed.scheme.input_part))
