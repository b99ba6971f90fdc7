"""GPTQ and NVFP4 through llm-compressor."""

from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
import transformers
from compressed_tensors.compressors import compress_module
from compressed_tensors.quantization import QuantizationScheme
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.observers import fused_mappings
from safetensors.torch import save_file
from torch.utils.data import DataLoader

from app.core.errors import QuantkilnError
from app.core.families import Family
from app.core.model.positions import Position, position_of
from app.core.schemes import Scheme, Treatment
from app.core.text import some_of
from workers.steps.quantize.source_view import library_source
from workers.steps.quantize.task import Outcome, Task


def quantize(task: Task) -> Outcome:
    context, [treatment] = task.context, task.contents.assignment.treatments
    context.progress("Loading the model")
    model = load_unfused(library_source(task), context.spec.trust_remote_code)
    planned = task.planned
    linears = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    targets = {name: position for name in linears if (position := position_of(name)) in planned and position}
    if missing := [planned[position] for position in planned.keys() - targets.values()]:
        message = f"transformers builds no Linear layer for {some_of(sorted(missing))}."
        raise QuantkilnError("quantizer_mismatch", message, "Add those modules to modules.ignore.")

    rounded: list[str] = []
    layer_of = {module: position[0] for name, module in linears.items() if (position := position_of(name))}

    def after_layer(modules: list[torch.nn.Module], rounded_so_far: list[str]) -> None:
        rounded[:] = [planned[targets[name]] for name in rounded_so_far]
        if layers := [layer_of[module] for module in modules if module in layer_of]:
            task.layers_done(max(layers) + 1)

    modifier = _modifier(treatment, [name for name in linears if name not in targets], after_layer)
    batches = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in task.tokens.split(task.batch_size)]
    _share_global_scales(task.contents.source.family)
    cache_bytes = 2 * 2 * task.tokens.numel() * context.plan.source.hidden_size  # A layer's inputs and outputs.
    task.layers_done(0)
    oneshot(
        model=model,
        processor=transformers.PreTrainedTokenizerBase(),  # The samples are token ids already.
        dataset=DataLoader(batches, batch_size=None),  # type: ignore[arg-type]
        recipe=modifier,
        pipeline="sequential",
        sequential_offload_device=str(task.device) if cache_bytes <= task.spare_bytes else "cpu",
        # Rounding leaves the weights as they are during calibration, so a second pass would add nothing.
        propagate_error=treatment.algorithm.needs_hessian,
        moe_calibrate_all_experts=treatment.algorithm.all_experts,
        trust_remote_code_model=context.spec.trust_remote_code,
    )
    context.progress("Packing")
    _save_packed(task, treatment.scheme, model, targets)
    return Outcome(("llmcompressor", "compressed-tensors"), rounded)


def load_unfused(folder: str, trust_remote_code: bool = False) -> Any:
    """The model with one Linear layer for each expert projection."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    composite = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto_class = transformers.AutoModelForImageTextToText if composite else transformers.AutoModelForCausalLM
    with load_quantizable_moe(auto_class):
        return auto_class.from_pretrained(folder, dtype="auto", trust_remote_code=trust_remote_code)


def _share_global_scales(family: Family) -> None:
    """llmcompressor 0.15 knows only some of the layers that vLLM fuses, and gives the members of the others
    different global scales, of which vLLM uses one for all.
    """
    unknown: defaultdict[str, list[str]] = defaultdict(list)
    for name, projection in family.projections.items():
        if projection.fused_into and name not in fused_mappings.FUSED_MODULE_NAMES:
            unknown[projection.fused_into].append(name)
    for fused, members in unknown.items():
        fused_mappings.FUSED_MODULE_MAPPINGS += (fused_mappings.FusedMapping(fused, tuple(members)),)
        fused_mappings.FUSED_MODULE_NAMES |= set(members)


def _modifier(
    treatment: Treatment, ignore: list[str], after_layer: Callable[[list[torch.nn.Module], list[str]], None]
) -> Any:
    solves = treatment.algorithm.solver == "gptq"
    base = GPTQModifier if solves else QuantizationModifier
    group = treatment.scheme.config_group()
    if treatment.scheme.input_part:
        group["input_activations"]["observer"] = "static_minmax"  # It keeps the largest input of all the batches.
    scheme = QuantizationScheme(targets=["Linear"], **group)

    class Reporting(base):  # type: ignore[misc, valid-type]
        def on_sequential_epoch_end(self, state: Any, event: Any, modules: list[torch.nn.Module], **rest: Any) -> None:
            super().on_sequential_epoch_end(state, event, modules, **rest)
            # llmcompressor 0.15 otherwise tells of these only in a log line.
            after_layer(modules, self._rtn_fallback_module_names if solves else [])

    return Reporting(config_groups={"group_0": scheme}, ignore=ignore)


def _save_packed(task: Task, scheme: Scheme, model: Any, targets: dict[str, Position]) -> None:
    """Save only the packed modules, one file for each layer. The export takes everything else from the source."""
    for layer, names in groupby(sorted(targets, key=targets.__getitem__), key=lambda name: targets[name][0]):
        tensors: dict[str, torch.Tensor] = {}
        for name in names:
            module = model.get_submodule(name)
            parts = scheme.parts(*module.weight.shape)
            compress_module(module)
            tensors |= {f"{name}.{part}": getattr(module, part).detach().cpu().contiguous().clone() for part in parts}
        save_file(tensors, task.context.workspace.packed / f"layer-{layer:04d}.safetensors")
