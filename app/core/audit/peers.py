"""Scales that can only be judged beside those of other modules."""

import re
import statistics
from collections import defaultdict

from app.core.audit.findings import Findings
from app.core.audit.measure import Grid
from app.core.audit.moved import Slopes
from app.core.audit.quantized import Result
from app.core.model.families import FUSED_GROUPS

# The largest activation that a scale implies. Real models stay within 0.01 to 300,000.
ACTIVATION_RANGE = (1e-4, 1e6)
# Against the median of the same projection elsewhere. A few layers do see massive activations.
PEER_RANGE = (1 / 300, 3e4)
_FEWEST_FAR_MODULES = 4
_NVFP4_TOP = 448 * 6
_NUMBER = re.compile(r"\.\d+\.")
_FUSED_NAME = {member: fused for fused, members in FUSED_GROUPS.items() for member in members}


def check_peers(results: list[Result], findings: Findings) -> None:
    siblings: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        parent, _, projection = result.packed.module.saved.name.rpartition(".")
        if projection in _FUSED_NAME:
            siblings[parent, _FUSED_NAME[projection]].append(result)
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
        largest = _NVFP4_TOP / scale if scale and scheme.input_scales == "global" else scale * Grid.of(scheme).top
        if scheme.input_scales == "global" and scale == 1:
            # What compressed-tensors 0.20 writes for a module that saw no token.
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
    return result.packed.name("input_global_scale" if result.packed.scheme.input_scales == "global" else "input_scale")
