"""The loop over layers: the next one is read, and the last one written, while this one is worked on."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Protocol

import torch

from app.core.model.dimensions import dimensions_of
from app.core.plan.sizes import activation_copies
from app.core.spec import Gptq
from workers.steps.quantize.stream.activations import Activations
from workers.steps.quantize.stream.decoder import Decoder, Layer
from workers.steps.quantize.stream.gptq import GptqQuantizer
from workers.steps.quantize.stream.nvfp4 import Nvfp4Quantizer
from workers.steps.quantize.stream.output import LayerFiles, Packed
from workers.steps.quantize.task import Outcome, Task


class LayerQuantizer(Protocol):
    """Both methods leave the layer's outputs in the activations."""

    def quantize(self, layer: Layer) -> Packed: ...

    def replay(self, layer: Layer, files: LayerFiles) -> None:
        """Carry the activations through a layer that an earlier attempt finished."""


@torch.inference_mode()
def quantize(task: Task) -> Outcome:
    context, method = task.context, task.context.plan.method
    if task.device.type == "cuda" and dimensions_of(task.contents.source).deltanet_state and not find_spec("fla"):
        context.warn(
            "DeltaNet layers run in plain torch. Install flash-linear-attention on the worker to speed them up."
        )
    files = LayerFiles(task)
    context.progress("Embedding the calibration samples")
    decoder = Decoder(task)
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        reading = reader.submit(decoder.read_layer, 0)
        needed = activation_copies(method) * task.tokens.numel() * decoder.bytes_per_token
        hidden = Activations(task.device, on_device=needed <= task.spare_bytes)
        for batch, ids in enumerate(task.tokens.split(files.batch_size)):
            hidden[batch] = decoder.embed(ids)
        decoder.drop_embeddings()
        quantizer: LayerQuantizer = (
            GptqQuantizer(method, context, hidden)
            if isinstance(method, Gptq)
            else Nvfp4Quantizer(method, context, hidden)
        )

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
                    quantizer.replay(layer, files)
                    continue
                packed = quantizer.quantize(layer)
            if writing:
                writing.result()
            writing = writer.submit(files.write, index, packed)
        if writing:
            writing.result()
    task.layers_done(context.plan.source.layers)
    details = {
        "batch_size": files.batch_size,
        "resumed_layers": files.finished,
        "activations_on_device": hidden.on_device,
    }
    return Outcome(("llmcompressor", "compressed-tensors"), details=details)
