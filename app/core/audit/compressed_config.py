"""A compressed-tensors `quantization_config`, read as vLLM reads it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt

from app.core.audit.findings import Findings
from app.core.audit.recipe import Recipe, notes_in
from app.core.audit.runtime_names import RuntimeNames, matcher
from app.core.errors import QuantkilnError
from app.core.model.anatomy import Linear, Role
from app.core.schemes import SCHEMES, Scheme
from app.core.schemes.scheme import Inputs

_FORMATS = {name: scheme for name, scheme in SCHEMES.items() if scheme.container == "compressed-tensors"}


class _Arguments(BaseModel):
    num_bits: int = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = Field(default=None, ge=-1)
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    dynamic: bool | Literal["local"] = False
    actorder: Literal["group", "dynamic", "weight", "static"] | bool | None = None


class _Group(BaseModel):
    targets: list[str] = Field(min_length=1)
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    output_activations: _Arguments | None = None
    format: str | None = None


class _Settings(BaseModel):
    format: str
    config_groups: dict[str, _Group]
    ignore: list[str] | None = None
    quantization_status: str = "compressed"
    kv_cache_scheme: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


class _Patterns:
    """Exact names and `re:` patterns. A name goes to the first entry that matches it."""

    def __init__(self, entries: Iterable[str], names: RuntimeNames) -> None:
        numbered = list(enumerate(entries))
        self._exact = {names.rename(entry): (order, entry) for order, entry in reversed(numbered)}
        self._regexes = [(order, entry, matcher(entry[3:])) for order, entry in numbered if entry.startswith("re:")]

    def match(self, name: str) -> str | None:
        by_pattern = next(((order, entry) for order, entry, regex in self._regexes if regex(name)), None)
        return min(filter(None, (self._exact.get(name), by_pattern)), default=(0, None))[1]


@dataclass(frozen=True)
class _Choice:
    scheme: Scheme
    recipe: Recipe


class CompressedConfig:
    def __init__(self, raw: dict[str, Any], names: RuntimeNames, findings: Findings) -> None:
        settings = _Settings.model_validate(raw)
        if settings.transform_config or (settings.sparsity_config or {}).get("format", "dense") != "dense":
            raise QuantkilnError("unsupported_format", "The weights are rotated or stored sparse.", "")
        if settings.format not in (*_FORMATS, "naive-quantized", "mixed-precision"):
            raise QuantkilnError("unsupported_format", f"The weights are stored as `{settings.format}`.", "")
        # Old versions of compressed-tensors wrote `frozen` over packed weights.
        if settings.quantization_status not in ("compressed", "frozen"):
            message = f"quantization_status is `{settings.quantization_status}`, so loaders expect unpacked weights."
            findings.add("config_mismatch", message)
        self.has_cache_scales = bool(settings.kv_cache_scheme) and not (settings.kv_cache_scheme or {}).get("dynamic")
        self.is_smoothed = "smoothing" in notes_in(raw)
        self._names, self._findings = names, findings
        self._ignore = _Patterns(settings.ignore or [], names)
        self._by_target: dict[str, _Choice] = {}  # Where two groups name one target, the later has it.
        for name, group in settings.config_groups.items():
            if group.output_activations and not group.output_activations.dynamic:
                raise QuantkilnError("unsupported_format", f"{name} quantizes outputs with stored scales.", "")
            if group.weights:
                if settings.format not in (group.format or settings.format, "mixed-precision"):
                    findings.add("config_mismatch", f"{name} is `{group.format}` in a `{settings.format}` checkpoint.")
                scheme = _scheme(group.format or settings.format, group.weights, group.input_activations)
                self._by_target |= dict.fromkeys(group.targets, _Choice(scheme, Recipe.declared_in(raw, scheme, name)))
        self._targets = _Patterns(self._by_target, names)
        self._by_class = {target.lower(): choice for target, choice in self._by_target.items()}

    def scheme_of(self, module: Linear, packed: bool) -> Scheme | None:
        """How loaders will expect the module on disk. Where they differ, one that disagrees with the disk wins."""
        names = self._names_of(module)
        if any(map(self._ignore.match, [*names, module.name] if packed else names)):
            return None
        choices = self._choices(module)
        if len({choice.scheme for choice in choices}) > 1:
            summary = "The config gives modules one scheme and their fused layer another, and vLLM takes the layer's"
            self._findings.add_tensor("fused_mismatch", summary, module.name)
        return choices[0].scheme if choices else None

    def recipe_of(self, module: Linear) -> Recipe:
        return self._choices(module)[0].recipe

    def _names_of(self, module: Linear) -> list[str]:
        names = [self._names.module(module)]
        if module.expert is None:
            names.append(self._names.layer(module))
        # vLLM does not take the head for a `Linear`. transformers does, and goes by the saved name.
        if module.role is Role.LM_HEAD:
            names.append(module.name)
        return names

    def _choices(self, module: Linear) -> list[_Choice]:
        """What each of the module's names leads to, or else what its class does."""
        targets = filter(None, map(self._targets.match, self._names_of(module)))
        by_class = self._by_class.get("embedding" if module.role is Role.EMBEDDINGS else "linear")
        return [self._by_target[target] for target in targets] or ([by_class] if by_class else [])


def _scheme(stored_as: str, weights: _Arguments, inputs: _Arguments | None) -> Scheme:
    if stored_as == "naive-quantized":
        stored_as = f"{weights.type}-quantized"
    if stored_as not in _FORMATS:
        raise QuantkilnError("unsupported_format", f"The weights are stored as `{stored_as}`.", "")
    layout = _FORMATS[stored_as]
    group_size = weights.group_size if weights.group_size and weights.group_size > 0 else None
    strategy = weights.strategy or ("group" if group_size else "channel" if weights.group_size else "tensor")
    fits = (weights.type == "int") == layout.integer and weights.num_bits in layout.allowed_bits
    if not fits or strategy not in layout.strategies or weights.dynamic:
        raise ValueError(f"`{stored_as}` cannot hold {weights.num_bits}-bit {weights.type} weights by {strategy}")
    if ("group" in strategy) != bool(group_size) or (strategy == "block") != bool(weights.block_structure):
        raise ValueError(f"the strategy `{strategy}` disagrees with group_size or block_structure")
    if any(part and part.type == "float" and not part.symmetric for part in (weights, inputs)):
        raise ValueError("floating-point weights and inputs are always symmetric")
    if size := layout.fixed_group_size:
        # Inputs that share the weights' global scale must share their format too.
        for arguments in filter(None, (weights, inputs if strategy == "tensor_group" else None)):
            if (arguments.type, arguments.num_bits, arguments.group_size) != (weights.type, weights.num_bits, size):
                raise ValueError(f"{layout.title} has {weights.num_bits}-bit {weights.type}s in groups of {size}")
    group_rows: int | None = None if strategy == "tensor" else 1
    if weights.block_structure:
        group_rows, group_size = weights.block_structure
    reordered = weights.actorder in (True, "group", "dynamic")
    return layout(weights.num_bits, group_size, group_rows, weights.symmetric, reordered, _inputs(inputs))


def _inputs(inputs: _Arguments | None) -> Inputs:
    if inputs is None:
        return "plain"
    if inputs.dynamic is True:
        return "dynamic"
    if inputs.strategy == "tensor_group":
        return "global"
    return "static" if inputs.symmetric else "static_asymmetric"
