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
from app.core.model.files import CONFIG_FILE

QUANTIZE_CONFIG_FILE = "quantize_config.json"

_QUANTIZER = {"quantizer": [f"quantkiln:{__version__}"]}


def quantization_config(contents: Contents) -> dict[str, Any]:
    return _WRITERS[contents.assignment.container](contents)


def config_files(contents: Contents) -> dict[str, dict[str, Any]]:
    """config.json, and for the GPTQ container the second copy of the settings that GPTQModel reads."""
    described = quantization_config(contents)
    second_copy = {QUANTIZE_CONFIG_FILE: described} if contents.assignment.container == "gptq" else {}
    return {CONFIG_FILE: contents.config | {"quantization_config": described}, **second_copy}


def _gptq_container(contents: Contents) -> dict[str, Any]:
    [group], [scheme] = contents.assignment.groups, contents.assignment.schemes
    return {
        "quant_method": "gptq",
        "checkpoint_format": "gptq",
        "bits": scheme.bits,
        "group_size": scheme.group_size,
        "sym": True,
        "desc_act": False,
        "lm_head": False,
        "pack_dtype": "int32",
        "dynamic": gptq_exclusions(contents),
        "meta": _QUANTIZER | group.method.notes(),
    }


def _compressed_tensors(contents: Contents) -> dict[str, Any]:
    [group], [scheme] = contents.assignment.groups, contents.assignment.schemes
    plain = contents.plain_linears
    # Runtimes rename the inside of a vision tower freely, so its root is ignored as a whole.
    roots = [f"re:{pattern}" for pattern in _root_patterns(plain)]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": scheme.format,
        "config_groups": {"group_0": {"targets": ["Linear"], "format": scheme.format, **scheme.config_group()}},
        "ignore": [*dict.fromkeys([*(name for name in plain if not outside_decoder(name)), "lm_head"]), *roots],
        "meta": _QUANTIZER | group.method.notes(),
    }


_WRITERS = {"gptq": _gptq_container, "compressed-tensors": _compressed_tensors}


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
