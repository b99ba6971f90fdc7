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
from app.core.model.smoothing import FACTORS_FILE
from app.core.schemes import Method, kv_cache

QUANTIZE_CONFIG_FILE = "quantize_config.json"

_QUANTIZER = {"quantizer": [f"quantkiln:{__version__}"]}


def quantization_config(contents: Contents) -> dict[str, Any]:
    return _WRITERS[contents.assignment.container](contents)


def config_files(contents: Contents) -> dict[str, dict[str, Any]]:
    """config.json, and for the GPTQ container the second copy of the settings that GPTQModel reads."""
    described = quantization_config(contents)
    second_copy = {QUANTIZE_CONFIG_FILE: described} if contents.assignment.container == "gptq" else {}
    return {CONFIG_FILE: contents.config | {"quantization_config": described}, **second_copy}


def compression_scheme(method: Method) -> dict[str, Any]:
    """A method's weights and activations, in compressed-tensors' terms."""
    return method.treatment().scheme.config_group()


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
    assignment, plain = contents.assignment, contents.plain_linears
    # Runtimes rename the inside of a vision tower freely, so its root is ignored as a whole.
    roots = [f"re:{pattern}" for pattern in _root_patterns(plain)]
    ignored = [*(name for name in plain if not outside_decoder(name)), *([] if contents.head else ["lm_head"])]
    uniform = len(assignment.groups) == 1 and not contents.head
    groups, notes = {}, {}
    for index, group in enumerate(assignment.groups):
        stored_as = group.method.treatment().scheme.format
        targets = ["Linear"] if uniform else _targets(contents, contents.modules_of(group.method))
        groups[f"group_{index}"] = {"targets": targets, "format": stored_as, **compression_scheme(group.method)}
        notes[f"group_{index}"] = group.method.notes()
    # An audit takes notes at the top for integers only, since that is how other quantizers mean theirs.
    at_top = uniform and (assignment.schemes[0].integer or not notes["group_0"])
    smoothing = {"smoothing": FACTORS_FILE} if contents.sites else {}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": assignment.format,
        "config_groups": groups,
        "ignore": [*dict.fromkeys(ignored), *roots],
        **({"kv_cache_scheme": kv_cache.CONFIG} if assignment.kv_cache else {}),
        "meta": _QUANTIZER | (notes["group_0"] if at_top else {"groups": notes}) | smoothing,
    }


_WRITERS = {"gptq": _gptq_container, "compressed-tensors": _compressed_tensors}


def gptq_exclusions(contents: Contents) -> dict[str, dict[str, Any]]:
    """`dynamic` rules for the plain projections."""
    plain = contents.plain_linears
    in_decoder = [linear for name, linear in plain.items() if not outside_decoder(name)]
    patterns = _layer_patterns(contents, in_decoder, others=contents.quantized)
    return {f"-:{pattern}": {} for pattern in (*patterns, *_root_patterns(plain))}


def _targets(contents: Contents, modules: list[Linear]) -> list[str]:
    names = {linear.name for linear in modules}
    patterns = _layer_patterns(contents, modules, [item for item in contents.source.linears if item.name not in names])
    heads = [rf"(.*\.)?{linear.projection}$" for linear in modules if linear.role is Role.LM_HEAD]
    return [f"re:{pattern}" for pattern in (*patterns, *heads)]


def _layer_patterns(contents: Contents, modules: list[Linear], others: list[Linear]) -> list[str]:
    """Patterns for the modules in decoder layers, and for none of `others`.

    Each matches any prefix and vLLM's fused name as well, because vLLM's versions differ in which name they look up.
    """
    shared = {_path_pattern(linear) for linear in others}
    layers: defaultdict[str, set[int]] = defaultdict(set)
    for linear in modules:
        if linear.layer is not None:
            layers[_path_pattern(linear)].add(linear.layer)
    stack = re.escape(contents.source.layers_prefix.split(".")[-2])
    patterns = []
    for path, numbers in layers.items():
        which = f"({'|'.join(map(str, sorted(numbers)))})" if path in shared else r"\d+"
        patterns.append(rf".*\b{stack}\.{which}\.{path}$")
    return patterns


def _path_pattern(linear: Linear) -> str:
    if linear.role is Role.EXPERTS:
        return r"\w+\.experts(\..*)?"
    paths = {name.partition(f".{linear.layer}.")[2] for name in (linear.name, linear.fused_name)}
    return f"({'|'.join(sorted(map(re.escape, paths)))})"


def _root_patterns(plain: dict[str, Linear]) -> list[str]:
    return [rf"(.*\.)?{root}\..*" for root in sorted(set(filter(None, map(outside_decoder, plain))))]
