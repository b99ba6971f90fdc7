"""What a saved checkpoint holds: the plan counts it and the export writes it.

Each tensor is part of a quantized module, copied, rewritten or added.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from app.core.assignment import Assignment
from app.core.model.anatomy import Anatomy, Linear, Role
from app.core.model.dimensions import dimensions_of
from app.core.model.files import is_processor_file
from app.core.model.headers import Tensor
from app.core.model.naming import Namespace, Naming
from app.core.model.smoothing import Site, rescalings_of, sites_of
from app.core.schemes import Method, Treatment, kv_cache

_INHERITED_KEYS = ("tie_word_embeddings", "dtype", "torch_dtype", "transformers_version")


@dataclass(frozen=True, slots=True)
class Carried:
    """A tensor that is copied byte for byte."""

    tensor: Tensor
    role: Role
    lent: bool  # It comes from the `wrapper_from` model.


@dataclass(frozen=True)
class Contents:
    naming: Naming
    assignment: Assignment = field(default_factory=Assignment)
    wrapper: Anatomy | None = None

    @property
    def source(self) -> Anatomy:
        return self.naming.source

    @cached_property
    def methods(self) -> dict[str, Method]:
        """The method of each quantized module, by the source's name for it."""
        by_layer = {layer: group.method for group in self.assignment.groups for layer in group.layers or ()}
        return {item.name: method for item in self.source.candidates if (method := by_layer.get(item.fused_name))}

    @cached_property
    def treatments(self) -> dict[str, Treatment]:
        """The scheme and algorithm of each quantized module, by the source's name for it."""
        by_method = {id(group.method): group.method.treatment() for group in self.assignment.groups}
        return {name: by_method[id(method)] for name, method in self.methods.items()}

    @cached_property
    def quantized(self) -> list[Linear]:
        return [linear for linear in self.source.candidates if linear.name in self.methods]

    def modules_of(self, method: Method) -> list[Linear]:
        return [linear for linear in self.quantized if self.methods[linear.name] is method]

    @property
    def head(self) -> Linear | None:
        """The output head, if it is quantized."""
        return next((linear for linear in self.quantized if linear.role is Role.LM_HEAD), None)

    @cached_property
    def wanted_sites(self) -> list[Site]:
        """The sites that feed a module whose algorithm smooths."""
        smoothed = {name for name, treatment in self.treatments.items() if treatment.algorithm.smoothing}
        sites = sites_of(self.source) if smoothed else ()
        return [site for site in sites if any(consumer.name in smoothed for consumer in site.consumers)]

    @cached_property
    def sites(self) -> list[Site]:
        """Those that are smoothed. Experts that stay unquantized are copied whole, so they cannot take a factor."""
        plain = {item.name for item in self.source.candidates if item.expert is not None} - self.methods.keys()
        return [site for site in self.wanted_sites if not any(consumer.name in plain for consumer in site.consumers)]

    @cached_property
    def rewritten(self) -> list[str]:
        """The source's tensors that stay unquantized but take a smoothing factor, such as norms and routers."""
        return [f"{module}.weight" for module in rescalings_of(self.sites) if module not in self.methods]

    @cached_property
    def added(self) -> list[str]:
        """The tensors that the source lacks, named as it would name them: the scales of the KV cache."""
        return cache_scale_names(self.source) if self.assignment.kv_cache else []

    @cached_property
    def lent_roles(self) -> tuple[Role, ...]:
        """The wrapper lends only what the source lacks."""
        if self.wrapper is None:
            return ()
        return tuple(role for role in (Role.VISION, Role.MTP) if not self.source.tensors_of(role))

    @cached_property
    def carried(self) -> dict[str, Carried]:
        """The tensors that are copied, by their saved names."""
        replaced = {linear.tensor for linear in self.quantized} - {self.source.embeddings} | set(self.rewritten)
        carried = {
            self.naming.rename(name, role): Carried(self.source.files.tensors[name], role, lent=False)
            for name, role in self.source.roles.items()
            if name not in replaced and self.naming.keeps(role)
        }
        if self.wrapper:
            for name in self.wrapper.tensors_of(*self.lent_roles):
                carried[name] = Carried(self.wrapper.files.tensors[name], self.wrapper.roles[name], lent=True)
        return carried

    @property
    def plain_linears(self) -> dict[str, Linear]:
        """The projections that stay as they are, by saved name."""
        plain = [item for item in self.source.linears if item.name not in self.methods and self.naming.keeps(item.role)]
        if self.wrapper:
            plain += [linear for linear in self.wrapper.linears if linear.role in self.lent_roles]
        return {self.naming.rename(linear.name, linear.role): linear for linear in plain}

    @property
    def has_vision(self) -> bool:
        return any(item.role is Role.VISION for item in self.carried.values())

    @property
    def side_files(self) -> list[str]:
        names = self.source.files.side_files
        return [name for name in names if self.naming.namespace is not Namespace.TEXT or not is_processor_file(name)]

    @property
    def lent_files(self) -> list[str]:
        names = self.wrapper.files.side_files if self.wrapper else []
        return [name for name in names if is_processor_file(name) and name not in self.source.files.sizes]

    @property
    def generated_files(self) -> dict[str, dict[str, Any]]:
        """The composite class cannot build its processor without these, so a wrapper that has none gets defaults."""
        wrapper = self.source.family.wrapper
        has_processor = any(map(is_processor_file, (*self.side_files, *self.lent_files)))
        if wrapper is None or self.naming.namespace is not Namespace.WRAPPED or has_processor:
            return {}
        return wrapper.processor_files

    @cached_property
    def config(self) -> dict[str, Any]:
        """The checkpoint's config.json, before `quantization_config` is added."""
        return untied(self._source_config()) if self.head and self.source.ties_head else self._source_config()

    def _source_config(self) -> dict[str, Any]:
        files, family = self.source.files, self.source.family
        inherited = {key: files.config[key] for key in _INHERITED_KEYS if key in files.config}
        if self.naming.namespace is Namespace.TEXT:
            return files.text_config | inherited | {"architectures": [family.text_architecture]}
        if self.naming.namespace is Namespace.SOURCE or family.wrapper is None:
            return dict(files.config)
        if self.source.composite and Role.VISION not in self.lent_roles:
            return dict(files.config)
        text_config = {key: value for key, value in files.text_config.items() if key != "architectures"}
        outer = self.wrapper.files.config if self.wrapper else {"vision_config": _placeholder_tower(text_config)}
        identity = {"architectures": [family.wrapper.architecture], "model_type": family.wrapper.model_type}
        return outer | inherited | identity | {"text_config": text_config}


def cache_scale_names(source: Anatomy) -> list[str]:
    blocks = {linear.name.rpartition(".")[0] for linear in source.linears}
    modules = (
        f"{source.layers_prefix}{layer}.{kind.module}"
        for layer, kind in enumerate(dimensions_of(source).attention)
        if kind.keeps_keys
    )
    return [f"{module}.{part}" for module in modules if module in blocks for part in kv_cache.PARTS]


def untied(config: dict[str, Any]) -> dict[str, Any]:
    """Loaders would otherwise put the embeddings in the place of a quantized head."""
    nested = {"text_config": untied(config["text_config"])} if isinstance(config.get("text_config"), dict) else {}
    return config | nested | {"tie_word_embeddings": False}


def _placeholder_tower(text_config: dict[str, Any]) -> dict[str, Any]:
    """The composite class wants a vision config even when `--language-model-only` never builds the tower."""
    return {"out_hidden_size": text_config.get("hidden_size"), "deepstack_visual_indexes": []}
