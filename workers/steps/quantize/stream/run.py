"""The loop over layers: the next one is read, and the last one written, while this one is worked on."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from app.core.model.weights import Weights
from workers.steps.quantize.stream.output import LayerFiles
from workers.steps.quantize.stream.tensors import Tensors
from workers.steps.quantize.stream.uncalibrated import UncalibratedLayers
from workers.steps.quantize.task import Outcome, Task


@torch.inference_mode()
def quantize(task: Task) -> Outcome:
    with Weights(task.context.workspace.source, task.contents.source.files) as weights:
        return _quantize(task, weights)


def _quantize(task: Task, weights: Weights) -> Outcome:
    files, calibrated_depth = LayerFiles(task), _calibrated_depth(task)
    uncalibrated, calibrated = UncalibratedLayers(task, weights), None
    if calibrated_depth:
        # It is imported here because transformers takes longer to import than a small model takes to round.
        from workers.steps.quantize.stream.calibrated import CalibratedLayers

        calibrated = CalibratedLayers(task, weights, files.batch_size)

    def read(index: int) -> Tensors:
        return (calibrated if calibrated and index < calibrated_depth else uncalibrated).read(index)

    depth = max([calibrated_depth, *(index + 1 for index, linears in task.targets.items() if linears)])
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        reading = reader.submit(read, 0)
        writing: Future[None] | None = None
        for index in range(depth):
            state = reading.result()
            if index + 1 < depth:
                reading = reader.submit(read, index + 1)
            layers = calibrated if index < calibrated_depth else None
            if index < files.finished:
                task.context.progress(f"Resuming: passing through finished layer {index + 1} of {files.finished}")
                if layers:
                    layers.replay(index, state, files.read(index))
                continue
            task.layers_done(index)
            packed = (layers or uncalibrated).quantize(index, state)
            if writing:
                writing.result()
            writing = writer.submit(files.write, index, packed)
        if writing:
            writing.result()
    task.layers_done(task.context.plan.source.layers)
    if calibrated is None:
        return Outcome((), resumed_layers=files.finished)
    return Outcome(
        ("llmcompressor", "compressed-tensors"),
        batch_size=files.batch_size,
        resumed_layers=files.finished,
        activations_on_device=calibrated.hidden.on_device,
    )


def _calibrated_depth(task: Task) -> int:
    """How many layers the samples pass through. Past the last one that needs them, there is nothing to learn."""
    treatments = task.contents.treatments
    needy = [
        index + 1
        for index, linears in task.targets.items()
        if any(treatments[linear.name].needs_calibration for linear in linears)
    ]
    return max([*needy, task.context.plan.source.layers if task.contents.added else 0])
