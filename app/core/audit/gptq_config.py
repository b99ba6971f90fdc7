"""A GPTQ `quantization_config`, read as vLLM and GPTQModel read it."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, StrictBool, StrictInt

from app.core.audit.findings import Findings
from app.core.audit.recipe import Recipe
from app.core.audit.runtime_names import RuntimeNames, matcher
from app.core.errors import QuantkilnError
from app.core.model.anatomy import QUANTIZABLE_ROLES, Linear, Role
from app.core.schemes import Scheme
from app.core.schemes.gptq import GptqInt

_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}


def _group_size(size: int) -> int:
    if size <= 0 and size != -1:
        raise ValueError("it must be positive, or -1")
    return size


def _rule(pattern: str) -> str:
    matcher(pattern.removeprefix("-:").removeprefix("+:"))
    return pattern


Bits = Literal[2, 3, 4, 8]
GroupSize = Annotated[StrictInt, AfterValidator(_group_size)]


class _Override(BaseModel):
    bits: Bits | None = None
    group_size: GroupSize | None = None
    sym: bool | None = None
    desc_act: bool | None = None


class GptqSettings(BaseModel):
    bits: Bits
    group_size: GroupSize
    sym: StrictBool
    desc_act: StrictBool
    lm_head: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    pack_dtype: str = "int32"
    dynamic: dict[Annotated[str, AfterValidator(_rule)], _Override | Literal[False] | None] | None = None
    modules_in_block_to_quantize: list[list[str]] | list[str] | None = None

    @property
    def layout(self) -> str:
        return self.checkpoint_format or self.format or "gptq"

    def essentials(self) -> dict[str, Any]:
        return self.model_dump(include={"bits", "group_size", "sym", "desc_act", "lm_head"}) | {
            "checkpoint_format": self.layout,
            "dynamic": self.dynamic or {},
        }


class GptqConfig:
    has_cache_scales = False
    is_smoothed = False

    def __init__(self, raw: dict[str, Any], names: RuntimeNames, findings: Findings) -> None:
        self.settings = settings = GptqSettings.model_validate(raw)
        if settings.layout not in _ZERO_OFFSETS or settings.pack_dtype != "int32":
            message = f"The GPTQ weights are laid out as `{settings.layout}` in {settings.pack_dtype}."
            raise QuantkilnError("unsupported_format", message, "")
        if settings.format not in (None, settings.layout):
            findings.add("config_mismatch", "`format` and `checkpoint_format` name different zero-point conventions.")
        self._recipe = Recipe.declared_in(raw, GptqInt(settings.bits))
        self._names = names
        self._findings = findings
        listed = settings.modules_in_block_to_quantize or []
        self._listed = {names.rename(name) for item in listed for name in ([item] if isinstance(item, str) else item)}

    def scheme_of(self, module: Linear, packed: bool) -> Scheme | None:
        """How loaders will expect the module on disk. Where they differ, one that disagrees with the disk wins."""
        if module.role is Role.LM_HEAD and not self.settings.lm_head:
            return None
        in_vllm = self._by_rules(self._names.layer(module))
        if module.expert is None:
            # With no list, vLLM takes a module for quantized when its tensors are.
            listed = self._is_listed(self._names.module(module)) if self._listed else packed
            in_vllm = in_vllm if listed else None
        if module.role is Role.MTP and not packed and not self._listed:
            return None
        in_library = self._by_rules(module.name)
        if packed:
            if in_vllm and in_library and in_vllm != in_library:
                summary = "A `dynamic` rule matches the saved name or vLLM's fused one, but not both"
                self._findings.add_tensor("config_mismatch", summary, module.name)
            return in_vllm and in_library
        in_reach = module.role in (*QUANTIZABLE_ROLES, Role.LM_HEAD) and not self._listed
        return in_vllm or (in_library if in_reach else None)

    def recipe_of(self, module: Linear) -> Recipe:
        return self._recipe

    def _is_listed(self, name: str) -> bool:
        return name in self._listed or any(entry in name for entry in self._listed)

    def _by_rules(self, name: str) -> Scheme | None:
        settings = self.settings
        for pattern, override in (settings.dynamic or {}).items():
            if matcher(pattern.removeprefix("-:").removeprefix("+:"))(name):
                if pattern.startswith("-:") or override is False:
                    return None
                settings = settings.model_copy(update=override.model_dump(exclude_none=True) if override else {})
                break
        grouped = settings.group_size != -1
        return GptqInt(
            settings.bits,
            settings.group_size if grouped else None,
            symmetric=settings.sym,
            reordered=settings.desc_act and grouped,
            zero_offset=_ZERO_OFFSETS[settings.layout],
        )
