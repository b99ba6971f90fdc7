"""The `quantization_config` that describes a checkpoint's contents, in its saved names.

It is written from the plan and not taken from a library: theirs name modules as the live model did, and carry
keys that older servers reject.
"""

import re
from collections import defaultdict
from typing import Any

from app import __version__
from app.core.model.anatomy import Linear, Role, outside_decoder
from app.core.model.contents import Contents
from app.core.plan.types import WeightFormat
from app.core.spec import Gptq, Nvfp4
from app.core.spec.recipe import NVFP4_GROUP_SIZE


def quantization_config(contents: Contents, method: Gptq | Nvfp4, weight_format: WeightFormat) -> dict[str, Any]:
    if isinstance(method, Gptq) and weight_format == "gptq":
        return {
            "quant_method": "gptq",
            "checkpoint_format": "gptq",
            "bits": method.bits,
            "group_size": method.group_size,
            "sym": True,
            "desc_act": False,
            "lm_head": False,
            "pack_dtype": "int32",
            "dynamic": gptq_exclusions(contents),
            "meta": _recipe_notes(method),
        }
    plain = contents.plain_linears
    # Runtimes rename the inside of a vision tower freely, so its root is ignored as a whole.
    roots = [f"re:{pattern}" for pattern in _root_patterns(plain)]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": weight_format,
        "config_groups": {"group_0": {"targets": ["Linear"], "format": weight_format, **compression_scheme(method)}},
        "ignore": [*dict.fromkeys([*(name for name in plain if not outside_decoder(name)), "lm_head"]), *roots],
        "meta": _recipe_notes(method),
    }


def _recipe_notes(method: Gptq | Nvfp4) -> dict[str, Any]:
    """Loaders ignore these. They tell an audit how far the weights were meant to move."""
    notes: dict[str, Any] = {"quantizer": [f"quantkiln:{__version__}"]}
    if isinstance(method, Gptq):
        notes |= method.model_dump(include={"qep", "scale_search", "act_order"}, exclude_none=True)
        if method.qep:
            notes["qep_alpha"] = method.qep_alpha
    return notes


def compression_scheme(method: Gptq | Nvfp4) -> dict[str, Any]:
    """In compressed-tensors' terms."""
    if isinstance(method, Gptq):
        integers = {"num_bits": method.bits, "type": "int", "strategy": "group", "group_size": method.group_size}
        return {"weights": integers | {"symmetric": True, "dynamic": False}}
    fp4 = {
        "num_bits": 4,
        "type": "float",
        "strategy": "tensor_group",
        "group_size": NVFP4_GROUP_SIZE,
        "symmetric": True,
        "scale_dtype": "torch.float8_e4m3fn",
    }
    return {"weights": fp4 | {"dynamic": False}, "input_activations": fp4 | {"dynamic": "local"}}


def gptq_exclusions(contents: Contents) -> dict[str, dict[str, Any]]:
    """`dynamic` rules for the plain projections. Each matches any prefix, and vLLM's fused name as well."""
    plain = contents.plain_linears
    quantized_paths = {_path_pattern(linear) for linear in contents.quantized}
    layers: defaultdict[str, set[int]] = defaultdict(set)
    for name, linear in plain.items():
        if linear.layer is not None and not outside_decoder(name):
            layers[_path_pattern(linear)].add(linear.layer)
    stack = re.escape(contents.source.layers_prefix.split(".")[-2])
    patterns = []
    for path, numbers in layers.items():
        which = f"({'|'.join(map(str, sorted(numbers)))})" if path in quantized_paths else r"\d+"
        patterns.append(rf".*\b{stack}\.{which}\.{path}$")
    return {f"-:{pattern}": {} for pattern in (*patterns, *_root_patterns(plain))}


def _path_pattern(linear: Linear) -> str:
    if linear.role is Role.EXPERTS:
        return r"\w+\.experts(\..*)?"
    paths = {name.partition(f".{linear.layer}.")[2] for name in (linear.name, linear.fused_name)}
    return f"({'|'.join(sorted(map(re.escape, paths)))})"


def _root_patterns(plain: dict[str, Linear]) -> list[str]:
    return [rf"(.*\.)?{root}\..*" for root in sorted(set(filter(None, map(outside_decoder, plain))))]
