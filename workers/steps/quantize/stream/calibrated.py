"""The layers that calibration must pass through."""

from importlib.util import find_spec

from app.core.model.dimensions import dimensions_of
from app.core.model.memory import activation_copies
from app.core.model.weights import Weights
from workers.steps.quantize.stream.activations import Activations
from workers.steps.quantize.stream.decoder import Decoder
from workers.steps.quantize.stream.quantizer import LayerQuantizer
from workers.steps.quantize.stream.tensors import Tensors
from workers.steps.quantize.task import Task


class CalibratedLayers:
    """They must be taken in order, from the first."""

    def __init__(self, task: Task, weights: Weights, batch_size: int) -> None:
        _warn_of_slow_attention(task)
        task.context.progress("Embedding the calibration samples")
        self._decoder = decoder = Decoder(task, weights)
        needed = activation_copies(task.contents.assignment) * task.tokens.numel() * decoder.bytes_per_token
        self.hidden = Activations(task.device, on_device=needed <= task.spare_bytes)
        for batch, ids in enumerate(task.tokens.split(batch_size)):
            self.hidden[batch] = decoder.embed(ids)
        decoder.drop_embeddings()
        self._quantizer = LayerQuantizer(task, weights, self.hidden)

    def read(self, index: int) -> Tensors:
        return self._decoder.read_layer(index)

    def quantize(self, index: int, state: Tensors) -> Tensors:
        with self._decoder.loaded(index, state) as layer:
            return self._quantizer.quantize(layer)

    def replay(self, index: int, state: Tensors, saved: Tensors) -> None:
        with self._decoder.loaded(index, state) as layer:
            self._quantizer.replay(layer, saved)


def _warn_of_slow_attention(task: Task) -> None:
    for kind in set(dimensions_of(task.contents.source).attention):
        if task.device.type == "cuda" and kind.fast_kernels and not find_spec(kind.fast_kernels[0]):
            name, package = type(kind).__name__, kind.fast_kernels[1]
            task.context.warn(f"{name} layers run in plain torch. Install {package} on the worker to speed them up.")
