"""Pairs every tensor of the source with its place in the checkpoint, and finds what is left over on either side."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

from app.core.audit.findings import Findings
from app.core.model.anatomy import Anatomy, Linear, Role
from app.core.model.contents import Contents, cache_scale_names
from app.core.model.headers import Tensor
from app.core.model.naming import Naming
from app.core.schemes.scheme import PACKED_PARTS

_CACHE_SCALE = re.compile(r"\.\w*attn\.[qkv]_scale$")
_REBUILT_ON_LOAD = (".inv_freq", ".position_ids", ".attn.masked_bias")


@dataclass(frozen=True, slots=True)
class Module:
    source: Linear
    saved: Linear  # This is the same projection under the checkpoint's name for it.
    parts: dict[str, Tensor]  # These are its quantization tensors. A plain module has none.


@dataclass(frozen=True, slots=True)
class Copy:
    """Elements of the checkpoint that must equal the source's."""

    name: str
    saved: Tensor
    original: Tensor
    elements: int
    saved_offset: int = 0
    original_offset: int = 0
    module: str | None = None  # This is the source's name for the module, when the elements are its weight.


@dataclass
class Ledger:
    modules: list[Module] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    lent: list[Copy] = field(default_factory=list)  # Their originals are the wrapper's.
    cache_scales: list[str] = field(default_factory=list)
    stray_biases: list[str] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)


class Accountant:
    def __init__(self, naming: Naming, checkpoint: Anatomy, wrapper: Anatomy | None, findings: Findings) -> None:
        self._naming, self._checkpoint, self._wrapper, self._findings = naming, checkpoint, wrapper, findings
        self._source = naming.source
        self._unclaimed = dict(checkpoint.files.tensors)
        self._plain = {linear.name: linear for linear in checkpoint.linears}
        self._packed: dict[str, list[str]] = defaultdict(list)
        for name in self._unclaimed:
            stem, _, part = name.rpartition(".")
            if part in PACKED_PARTS:
                self._packed[stem].append(part)
        self._ledger = Ledger()

    def account(self, has_cache_scales: bool) -> Ledger:
        for linear in self._source.linears:
            self._claim_module(linear)
        in_modules = {linear.tensor for linear in self._source.linears}
        for name, role in self._source.roles.items():
            if name not in in_modules:
                self._claim_tensor(name, role)
        if self._wrapper:
            lent_roles = Contents(self._naming, wrapper=self._wrapper).lent_roles
            for name in self._wrapper.tensors_of(*lent_roles):
                self._claim_copy(name, self._wrapper.files.tensors[name], self._ledger.lent, self._wrapper.roles[name])
            lent = (linear for linear in self._wrapper.linears if linear.role in lent_roles)
            self._ledger.modules += [Module(linear, linear, {}) for linear in lent]
        self._claim_written_head()
        self._sort_leftovers(has_cache_scales)
        return self._ledger

    def _claim_module(self, linear: Linear) -> None:
        name = self._naming.rename(linear.name, linear.role)
        saved = linear if name == linear.name else replace(linear, name=name)
        original = self._source.files.tensors[linear.tensor]
        if name in self._packed:
            parts = [*self._packed.pop(name), *["weight"] * (f"{name}.weight" in self._unclaimed)]
            tensors = {part: self._unclaimed.pop(f"{name}.{part}") for part in parts}
            self._ledger.modules.append(Module(linear, saved, tensors))
        elif (plain := self._plain.get(name)) and (plain.rows, plain.columns) == (linear.rows, linear.columns):
            self._unclaimed.pop(plain.tensor, None)
            tensor = self._checkpoint.files.tensors[plain.tensor]
            self._ledger.copies.append(
                Copy(plain.tensor, tensor, original, linear.elements, plain.offset, linear.offset, linear.name)
            )
            self._ledger.modules.append(Module(linear, saved, {}))
        elif linear.role is Role.LM_HEAD and f"{name}.weight" not in self._unclaimed and self._tied():
            self._claim_dropped_head(f"{name}.weight", original)
        elif self._naming.keeps(linear.role):
            shaped = replace(original, shape=(linear.rows, linear.columns))
            self._claim_copy(f"{name}.weight", shaped, self._ledger.copies, linear.role)

    def _claim_tensor(self, name: str, role: Role) -> None:
        saved, original = self._naming.rename(name, role), self._source.files.tensors[name]
        if saved.removesuffix(".weight") in self._packed and len(original.shape) == 2:
            self._claim_module(Linear(name.removesuffix(".weight"), role, None, *original.shape[:2], name))
        elif saved not in self._unclaimed and name.endswith(_REBUILT_ON_LOAD):
            self._findings.add_tensor("redundant_tensor", "Buffers that loaders rebuild were left out", saved)
        elif saved in self._unclaimed or self._naming.keeps(role):
            self._claim_copy(saved, original, self._ledger.copies, role, name.removesuffix(".weight"))

    def _claim_copy(
        self, name: str, original: Tensor, copies: list[Copy], role: Role, module: str | None = None
    ) -> None:
        saved = self._unclaimed.pop(name, None)
        if saved is None:
            what = {Role.MTP: "MTP tensors", Role.VISION: "vision tensors", Role.EXPERTS: "experts"}.get(
                role, "tensors"
            )
            self._findings.add_tensor("missing_tensor", f"The checkpoint lacks {what}", name)
        elif saved.shape != original.shape:
            detail = f"{list(saved.shape)}, not {list(original.shape)}"
            self._findings.add_tensor("tensor_changed", "Untouched tensors have another shape", name, detail)
        else:
            copies.append(Copy(name, saved, original, original.elements, module=module))

    def _tied(self) -> bool:
        files = self._checkpoint.files
        return files.config.get("tie_word_embeddings", files.text_config.get("tie_word_embeddings")) is not False

    def _claim_dropped_head(self, name: str, original: Tensor) -> None:
        """Loaders will use the embeddings in its place, so those must equal it."""
        embeddings = self._naming.rename(self._source.embeddings or "", Role.EMBEDDINGS)
        saved = self._checkpoint.files.tensors.get(embeddings)
        if saved is None or saved.shape != original.shape:
            self._findings.add_tensor("missing_tensor", "The checkpoint lacks tensors", name)
            return
        self._findings.add_tensor("redundant_tensor", "The tied output head was left out", name)
        self._ledger.copies.append(Copy(name, saved, original, original.elements))

    def _claim_written_head(self) -> None:
        embeddings = self._source.embeddings
        heads = self._checkpoint.tensors_of(Role.LM_HEAD)
        if embeddings is None or self._source.tensors_of(Role.LM_HEAD):
            return
        original = self._source.files.tensors[embeddings]
        name = heads[0].rpartition(".")[0] if heads else None
        if name is None and not self._tied():
            self._findings.add_tensor("missing_tensor", "The config unties the output head", "lm_head.weight")
        elif name:
            if name not in self._packed:
                self._findings.add_tensor("redundant_tensor", "The tied output head was written out", f"{name}.weight")
            self._claim_module(Linear(name, Role.LM_HEAD, None, original.shape[0], original.shape[1], embeddings))

    def _sort_leftovers(self, has_cache_scales: bool) -> None:
        borrowed = self._checkpoint.composite and not self._source.composite and not self._wrapper
        packed = {module.saved.name for module in self._ledger.modules if module.parts}
        for name in self._unclaimed:
            if has_cache_scales and _CACHE_SCALE.search(name):
                self._ledger.cache_scales.append(name)
            elif name.endswith(".bias") and name.removesuffix(".bias") in packed:
                self._ledger.stray_biases.append(name)
            elif borrowed and self._checkpoint.roles[name] in (Role.VISION, Role.MTP):
                self._ledger.unverified.append(name)
            else:
                self._findings.add_tensor("unexpected_tensor", "Tensors answer to nothing in the source", name)
        if has_cache_scales and not self._ledger.cache_scales:
            self._findings.add("config_mismatch", "The config has a kv_cache_scheme, but there are no KV cache scales.")
        elif has_cache_scales:
            # vLLM takes a missing scale for 1, and says nothing.
            wanted = {self._naming.rename(name, Role.SMALL) for name in cache_scale_names(self._source)}
            for name in wanted.difference(self._ledger.cache_scales):
                self._findings.add_tensor("missing_tensor", "Attention layers lack KV cache scales", name)
        if borrowed and not self._checkpoint.tensors_of(Role.VISION):
            self._findings.add("no_vision_weights", "The config is composite, but there is no vision tower.")
