"""The loop over layers: the next one is read, and the last one written, while this one is worked on."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import torch

from app.core.model.dimensions import dimensions_of
from app.core.model.memory import activation_copies
from app.core.model.weights import Weights
from workers.steps.quantize.stream.activations import Activations
from workers.steps.quantize.stream.decoder import Decoder
from workers.steps.quantize.stream.output import LayerFiles
from workers.steps.quantize.stream.quantizer import LayerQuantizer
from workers.steps.quantize.task import Outcome, Task


@torch.inference_mode()
def quantize(task: Task) -> Outcome:
    with Weights(task.context.workspace.source, task.contents.source.files) as weights:
        return _quantize(task, weights)


def _quantize(task: Task, weights: Weights) -> Outcome:
    context = task.context
    for kind in set(dimensions_of(task.contents.source).attention):
        if task.device.type == "cuda" and kind.fast_kernels and not find_spec(kind.fast_kernels[0]):
            name, package = type(kind).__name__, kind.fast_kernels[1]
            context.warn(f"{name} layers run in plain torch. Install {package} on the worker to speed them up.")
    files = LayerFiles(task)
    context.progress("Embedding the calibration samples")
    decoder = Decoder(task, weights)
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        reading = reader.submit(decoder.read_layer, 0)
        needed = activation_copies(task.contents.assignment) * task.tokens.numel() * decoder.bytes_per_token
        hidden = Activations(task.device, on_device=needed <= task.spare_bytes)
        for batch, ids in enumerate(task.tokens.split(files.batch_size)):
            hidden[batch] = decoder.embed(ids)
        decoder.drop_embeddings()
        quantizer = LayerQuantizer(task, hidden)

        # Past the last quantized module there is nothing to learn.
        depth = 1 + max(linear.layer or 0 for linear in task.contents.quantized)
        writing = None
        for index in range(depth):
            if index >= files.finished:
                task.layers_done(index)
            with decoder.loaded(index, reading.result()) as layer:
                if index + 1 < depth:
                    reading = reader.submit(decoder.read_layer, index + 1)
                if index < files.finished:
                    context.progress(f"Resuming: passing through finished layer {index + 1} of {files.finished}")
                    quantizer.replay(layer, files.read(index))
                    continue
                packed = quantizer.quantize(layer)
            if writing:
                writing.result()
            writing = writer.submit(files.write, index, packed)
        if writing:
            writing.result()
    task.layers_done(context.plan.source.layers)
    return Outcome(
        ("llmcompressor", "compressed-tensors"),
        batch_size=files.batch_size,
        resumed_layers=files.finished,
        activations_on_device=hidden.on_device,
    )
