"""GPTQ through GPTQModel."""

from functools import partial
from typing import Any

from gptqmodel import GPTQModel, QuantizeConfig
from gptqmodel.models.base import BaseQModel

from app.core.model.positions import position_of
from app.core.model.quantization_config import gptq_exclusions
from workers.steps.quantize.source_view import library_source
from workers.steps.quantize.task import Outcome, Task


def quantize(task: Task) -> Outcome:
    context, [scheme] = task.context, task.contents.assignment.schemes
    config = QuantizeConfig(
        bits=scheme.bits,
        group_size=scheme.group_size,
        sym=True,
        desc_act=False,
        dynamic=gptq_exclusions(task.contents) or None,
        device=str(task.device),
        offload_to_disk_path=str(context.folder / "offload"),
    )
    context.progress("Loading the model")
    model = GPTQModel.load(library_source(task), config, trust_remote_code=context.spec.trust_remote_code)

    def on_layer(layer_idx: int, submodule_finalized: bool) -> None:
        if not submodule_finalized:  # It is called again, from another thread, once the layer is packed.
            task.layers_done(layer_idx + 1)

    # gptqmodel 7.6 demands conversations for some composite models. Its plain path takes token ids.
    model.prepare_dataset = partial(BaseQModel.prepare_dataset, model)
    model.layer_callback = on_layer
    task.layers_done(0)
    samples = [{"input_ids": ids, "attention_mask": ids.new_ones(ids.shape)} for ids in task.tokens]
    logs = model.quantize(samples, batch_size=task.batch_size, calibration_sort=None)
    context.progress("Packing")
    model.save(str(context.workspace.packed))
    return Outcome(("gptqmodel",), _rounded_to_nearest(task, logs))


def _rounded_to_nearest(task: Task, logs: dict[str, list[dict[str, Any]]]) -> list[str]:
    """gptqmodel 7.6 writes `fallback(rtn): ...` in place of such a module's loss."""
    planned = task.planned
    rows = (row for log in logs.values() for row in log if "fallback" in str(row["loss"]))
    return [planned[position_of(f"layers.{row['layer']}.{row['module']}")] for row in rows]
