"""Holds `quantization_config` against the modules on disk, from headers alone."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from pydantic import ValidationError

from app.core.audit.accounting import Ledger, Module
from app.core.audit.compressed_config import CompressedConfig
from app.core.audit.findings import Findings
from app.core.audit.gptq_config import GptqConfig, GptqSettings
from app.core.audit.recipe import Recipe
from app.core.audit.runtime_names import RuntimeNames
from app.core.errors import QuantkilnError
from app.core.model.anatomy import Role, dissect
from app.core.model.files import read_json
from app.core.model.folder import folder_reader
from app.core.model.headers import Tensor
from app.core.model.quantization_config import QUANTIZE_CONFIG_FILE
from app.core.model.weights import Weights
from app.core.remedies import remedy_for
from app.core.schemes import Scheme
from app.core.schemes.scheme import PACKED_PARTS

QuantizationConfig = GptqConfig | CompressedConfig


@dataclass(frozen=True)
class QuantizedModule:
    """A quantized module whose tensors are all there, in the right shapes."""

    module: Module
    scheme: Scheme
    recipe: Recipe = field(default_factory=Recipe)  # The config declares this for it.

    @property
    def parts(self) -> dict[str, Tensor]:
        """The module's tensors, without any that have no place in the scheme."""
        saved = self.module.saved
        return {part: self.module.parts[part] for part in self.scheme.parts(saved.rows, saved.columns)}

    def name(self, part: str) -> str:
        return f"{self.module.saved.name}.{part}"


def read_quantization_config(checkpoint: Weights, findings: Findings) -> QuantizationConfig | None:
    files = checkpoint.files
    raw = files.config.get("quantization_config") or files.text_config.get("quantization_config")
    if not isinstance(raw, dict):
        findings.add("not_quantized", "config.json has no quantization_config, so loaders expect plain weights.")
        return None
    if (files.text_config.get("quantization_config") or raw) != raw:
        findings.add("config_mismatch", "text_config has a quantization_config of its own, which differs.")
    method = raw.get("quant_method")
    try:
        if method == "compressed-tensors":
            return CompressedConfig(raw, RuntimeNames.of(files), findings)
        if method == "gptq":
            config = GptqConfig(raw, RuntimeNames.of(files), findings)
            _check_second_copy(config.settings, checkpoint, findings)
            return config
        findings.add("unsupported_format", f"quant_method is `{method}`.")
    except QuantkilnError as error:
        findings.add(error.problem.code, error.problem.message)
    except ValidationError as error:
        findings.add("invalid_quantization_config", "quantization_config is invalid", *_reasons(error))
    except ValueError as error:
        findings.add("invalid_quantization_config", "quantization_config is invalid", str(error))
    return None


def _reasons(error: ValidationError) -> list[str]:
    return [f"{'.'.join(map(str, problem['loc']))} ({remedy_for(problem)})" for problem in error.errors()]


def _check_second_copy(settings: GptqSettings, checkpoint: Weights, findings: Findings) -> None:
    """GPTQModel reads quantize_config.json, and vLLM config.json."""
    if QUANTIZE_CONFIG_FILE not in checkpoint.files.sizes:
        return
    try:
        second = GptqSettings.model_validate(read_json(QUANTIZE_CONFIG_FILE, folder_reader(checkpoint.folder)))
    except QuantkilnError as error:
        findings.add("invalid_quantization_config", error.problem.message)
    except ValidationError as error:
        findings.add("invalid_quantization_config", f"{QUANTIZE_CONFIG_FILE} is invalid", *_reasons(error))
    else:
        for key, value in settings.essentials().items():
            if second.essentials()[key] != value:
                findings.add("config_mismatch", f"config.json and {QUANTIZE_CONFIG_FILE} disagree", key)


def check_modules(ledger: Ledger, config: QuantizationConfig, findings: Findings) -> list[QuantizedModule]:
    """The modules that can be decoded."""
    decodable = []
    layers: dict[str, dict[Scheme | None, str]] = defaultdict(dict)
    for module in ledger.modules:
        name, packed = module.saved.name, bool(module.parts)
        scheme = config.scheme_of(module.saved, packed)
        if scheme is None and packed:
            findings.add_tensor("config_mismatch", "Modules are quantized, but the config says they are not", name)
            continue
        layers[module.saved.fused_name].setdefault(scheme if packed else None, name)
        if scheme and not packed:
            findings.add_tensor("config_mismatch", "Modules are not quantized, but the config says they are", name)
        elif scheme and not module.saved.elements:
            findings.add_tensor("tensor_layout", "Quantized modules are empty", name)
        elif scheme and _check_parts(module, scheme, findings):
            _check_vllm_support(module, scheme, findings)
            decodable.append(QuantizedModule(module, scheme, config.recipe_of(module.saved)))
    for members in layers.values():
        if len(members) > 1:
            for scheme, name in members.items():
                summary = "Modules that vLLM fuses into one layer differ in precision"
                findings.add_tensor("fused_mismatch", summary, name, str(scheme or "not quantized"))
    if not any(module.parts for module in ledger.modules):
        findings.add("not_quantized", "None of the source's modules is quantized.")
    return decodable


def decodable_modules(checkpoint: Weights) -> list[QuantizedModule]:
    """The quantized modules of a checkpoint that has passed its audit, found without its source."""
    config = read_quantization_config(checkpoint, Findings())
    stored: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in checkpoint.tensors.items():
        module, _, part = name.rpartition(".")
        stored[module][part] = tensor
    # With placeholders for the packed weights, the checkpoint's names can be dissected like any model's.
    packed = {name: parts for name, parts in stored.items() if parts.keys() & PACKED_PARTS}
    placeholders = {f"{name}.weight": Tensor("BF16", (1, 1), "", 0) for name in packed}
    anatomy = dissect(replace(checkpoint.files, tensors=checkpoint.tensors | placeholders))
    modules = []
    for linear in anatomy.linears:
        if config and linear.name in packed and (scheme := config.scheme_of(linear, packed=True)):
            codes = packed[linear.name][scheme.codes_part]
            rows = codes.shape[scheme.transposed]
            shaped = replace(linear, rows=rows, columns=codes.nbytes * 8 // scheme.bits // rows)
            modules.append(QuantizedModule(Module(shaped, shaped, packed[linear.name]), scheme))
    return modules


def _check_parts(module: Module, scheme: Scheme, findings: Findings) -> bool:
    name = module.saved.name
    expected = scheme.parts(module.saved.rows, module.saved.columns)
    for part in module.parts.keys() - expected.keys():
        findings.add_tensor("unexpected_tensor", f"Tensors have no place in {scheme}", f"{name}.{part}")
    complete = True
    for part, wanted in expected.items():
        tensor = module.parts.get(part)
        if tensor is None:
            findings.add_tensor("missing_tensor", "Quantized modules lack tensors", f"{name}.{part}")
        elif not wanted.fits(tensor.dtype, tensor.shape):
            detail = f"{tensor.dtype} {list(tensor.shape)}, not {wanted}"
            findings.add_tensor("tensor_layout", f"Tensors do not fit {scheme}", f"{name}.{part}", detail)
        else:
            continue
        complete = False
    return complete


def _check_vllm_support(module: Module, scheme: Scheme, findings: Findings) -> None:
    name, columns = module.saved.name, module.saved.columns
    if scheme.group_rows == 1 and columns % (scheme.group_size or columns):
        summary = "The group size does not divide the width, so vLLM allocates too few scales"
        findings.add_tensor("tensor_layout", summary, name, f"{columns} by {scheme.group_size}")
    if module.saved.role in (Role.ROUTERS, Role.SHARED_EXPERT_GATES):
        findings.add_tensor("config_mismatch", "Routers are quantized, and vLLM builds most of them plain", name)
    for what in scheme.refusals():
        findings.add_tensor("vllm_unsupported", f"vLLM does not load {what}", name)
