"""What each tensor of a model is for, worked out from names and shapes."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

from app.core.families import Family, family_of
from app.core.families.attention import DeltaNet
from app.core.families.family import PLAIN_COLUMN, FusedExperts, Projection
from app.core.model.files import ModelFiles
from app.core.model.headers import Tensor


class Role(StrEnum):
    ATTENTION = "attention"
    MLP = "mlp"
    EXPERTS = "experts"
    LM_HEAD = "lm_head"
    EMBEDDINGS = "embeddings"
    NORMS = "norms"
    ROUTERS = "routers"
    SHARED_EXPERT_GATES = "shared_expert_gates"
    DELTANET_GATES = "deltanet_gates"
    VISION = "vision"
    MTP = "mtp"
    SMALL = "small_tensors"
    UNRECOGNISED = "unrecognised"


QUANTIZABLE_ROLES = (Role.ATTENTION, Role.MLP, Role.EXPERTS)

_VISION = re.compile(r"(^|\.)(visual|vision_\w+|audio_\w+|multi_modal_projector|connector|embed_vision|embed_audio)\.")
_MTP = re.compile(r"(^|\.)mtp\.")
_LM_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.")
_EMBEDDING = re.compile(r"embed|(^|\.)w[tp]e\.")
_LAYER = re.compile(r"(.*?\.)(\d+)\.")
_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,8})\.")
_ROUTER = re.compile(r"\.(gate|router|router\.\w+)\.(weight|bias)$")
_MLP = re.compile(r"\.(mlp|feed_forward|ffn|shared_mlp|shared_experts?|fc\d)\.")
_ATTENTION = re.compile(r"\.\w*(attn|attention)\.")
_DELTANET_GATES = tuple(f".{gate}.weight" for gate in DeltaNet.gates)


@dataclass(frozen=True, slots=True)
class Linear:
    """One projection, [rows, columns] = [outputs, inputs]. A fused 3-D tensor holds many."""

    name: str  # This is the source's name for it, with fused experts spelled one by one.
    role: Role
    layer: int | None
    rows: int
    columns: int
    tensor: str
    offset: int = 0  # Its rows start so many elements into the tensor, and are contiguous from there.
    in_vllm: Projection = PLAIN_COLUMN

    @property
    def elements(self) -> int:
        return self.rows * self.columns

    @property
    def projection(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def fused_name(self) -> str:
        """The vLLM layer that holds this projection. All of a layer's experts are one."""
        if expert := _EXPERT.match(self.name):
            return expert[1]
        return self.matrix_name

    @property
    def matrix_name(self) -> str:
        """The projection together with those that vLLM stacks on it, such as one expert's gate and up."""
        fused = self.in_vllm.fused_into
        return f"{self.name.rpartition('.')[0]}.{fused}" if fused else self.name

    @property
    def expert(self) -> int | None:
        """Its number among the routed experts of its layer."""
        expert = _EXPERT.match(self.name)
        return int(expert[2]) if expert else None


@dataclass(frozen=True)
class Anatomy:
    files: ModelFiles
    family: Family
    layers_prefix: str  # Such as `model.language_model.layers.`.
    roles: dict[str, Role]  # Every tensor has one.
    linears: list[Linear]  # These are all the projections, whether they may be quantized or not.

    @property
    def language_prefix(self) -> str:
        """Such as `model.language_model.`."""
        parent = self.layers_prefix.removesuffix(".").rpartition(".")[0]
        return f"{parent}." if parent else ""

    @property
    def composite(self) -> bool:
        return isinstance(self.files.config.get("text_config"), dict)

    @property
    def settings(self) -> dict[str, Any]:
        """The language model's config, with the family's defaults where it is silent."""
        return self.family.config_defaults | self.files.text_config

    @cached_property
    def fused_tensors(self) -> set[str]:
        return {name for name in self.tensors_of(Role.EXPERTS) if len(self.files.tensors[name].shape) == 3}

    @cached_property
    def candidates(self) -> list[Linear]:
        """All that may be quantized. Where the output head is tied, it is read from the embeddings."""
        found = [linear for linear in self.linears if linear.role in (*QUANTIZABLE_ROLES, Role.LM_HEAD)]
        if self.embeddings and not self.tensors_of(Role.LM_HEAD):
            rows, columns = self.files.tensors[self.embeddings].shape
            found.append(Linear("lm_head", Role.LM_HEAD, None, rows, columns, self.embeddings))
        return found

    @property
    def embeddings(self) -> str | None:
        """The name of the table of token embeddings."""
        tensors = self.files.tensors
        tables = (name for name in self.tensors_of(Role.EMBEDDINGS) if len(tensors[name].shape) == 2)
        return max(tables, key=lambda name: tensors[name].elements, default=None)

    @property
    def ties_head(self) -> bool:
        return (self.settings | self.files.config).get("tie_word_embeddings") is not False

    @property
    def needs_unfusing(self) -> bool:
        """Its experts are fused, and its family's published checkpoints are not."""
        return bool(self.fused_tensors) and self.family.known and not self.family.published_fused

    def tensors_of(self, *roles: Role) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]


def dissect(files: ModelFiles) -> Anatomy:
    family = family_of(files.model_type)
    layers_prefix = _find_layers(files)
    depth = files.text_config.get("num_hidden_layers")
    experts = list(_unfuse_experts(files, family, layers_prefix))
    fused = {expert.tensor for expert in experts}
    roles: dict[str, Role] = {}
    linears: list[Linear] = []
    for name, tensor in files.tensors.items():
        layer = _layer_of(name, layers_prefix)
        if layer is not None and isinstance(depth, int) and layer >= depth:
            role = Role.MTP  # Some models number their MTP layers after the last real one.
        else:
            role = Role.EXPERTS if name in fused else _role_of(name, tensor, in_layer=layer is not None)
        roles[name] = role
        if len(tensor.shape) == 2 and name.endswith(".weight") and not _is_table(name, role):
            linears.append(Linear(name.removesuffix(".weight"), role, layer, tensor.shape[0], tensor.shape[1], name))
    linears += [expert for expert in experts if roles[expert.tensor] is Role.EXPERTS]
    linears = [replace(linear, in_vllm=family.projection(linear.projection)) for linear in linears]
    linears.sort(key=lambda linear: (linear.layer is None, linear.layer or 0, linear.name))
    return Anatomy(files, family, layers_prefix, roles, linears)


def outside_decoder(name: str) -> str | None:
    """The root of the vision tower or MTP head that holds this name, such as `visual`."""
    root = _VISION.search(name) or _MTP.search(name)
    return root[0].strip(".") if root else None


def _find_layers(files: ModelFiles) -> str:
    """The decoder is the numbered stack with the most weights."""
    weights: Counter[str] = Counter()
    for name, tensor in files.tensors.items():
        if (stack := _LAYER.match(name)) and not outside_decoder(stack[1]):
            weights[stack[1]] += tensor.elements
    return weights.most_common(1)[0][0] if weights else "model.layers."


def _layer_of(name: str, layers_prefix: str) -> int | None:
    number = name[len(layers_prefix) :].partition(".")[0]
    return int(number) if name.startswith(layers_prefix) and number.isdecimal() and len(number) < 9 else None


def _is_table(name: str, role: Role) -> bool:
    return role in (Role.EMBEDDINGS, Role.NORMS) or (role in (Role.VISION, Role.MTP) and "embed" in name[-24:])


def _role_of(name: str, tensor: Tensor, in_layer: bool) -> Role:
    if not in_layer:
        outside = ((_MTP, Role.MTP), (_VISION, Role.VISION), (_LM_HEAD, Role.LM_HEAD), (_EMBEDDING, Role.EMBEDDINGS))
        for pattern, role in outside:
            if pattern.search(name):
                return role
    if "norm" in name or ".ln_" in name:
        return Role.NORMS
    if _ROUTER.search(name):
        return Role.ROUTERS
    if len(tensor.shape) < 2 or "conv" in name:
        return Role.SMALL
    if ".shared_expert_gate." in name:
        return Role.SHARED_EXPERT_GATES
    if name.endswith(_DELTANET_GATES):
        return Role.DELTANET_GATES
    if in_layer and len(tensor.shape) == 2 and name.endswith(".weight"):
        for pattern, role in ((_EXPERT, Role.EXPERTS), (_MLP, Role.MLP), (_ATTENTION, Role.ATTENTION)):
            if pattern.search(name):
                return role
    return Role.UNRECOGNISED


def _unfuse_experts(files: ModelFiles, family: Family, layers_prefix: str) -> Iterator[Linear]:
    gate, up, down = family.expert_projections
    for layout in {family.fused_experts, FusedExperts()}:
        for name, tensor in files.tensors.items():
            if not name.endswith(f".{layout.gate_up}") or (layer := _layer_of(name, layers_prefix)) is None:
                continue
            block = name.removesuffix(layout.gate_up)
            down_name = block + layout.down
            if down_name not in files.tensors or len(files.tensors[down_name].shape) != 3:
                continue
            count, hidden, inner = files.tensors[down_name].shape
            # Transposed and interleaved layouts stay unrecognised rather than misread.
            if tensor.shape != (count, 2 * inner, hidden) or not tensor.elements:
                continue
            size = inner * hidden
            for index in range(count):
                expert = f"{block}experts.{index}"
                yield Linear(f"{expert}.{gate}", Role.EXPERTS, layer, inner, hidden, name, 2 * index * size)
                yield Linear(f"{expert}.{up}", Role.EXPERTS, layer, inner, hidden, name, (2 * index + 1) * size)
                yield Linear(f"{expert}.{down}", Role.EXPERTS, layer, hidden, inner, down_name, index * size)
