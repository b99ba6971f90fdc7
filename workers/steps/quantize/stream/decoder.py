"""transformers' own language model, with weights in only one layer at a time."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

from app.core.errors import QuantkilnError
from app.core.model.dimensions import dimensions_of
from app.core.model.headers import Tensor
from app.core.model.weights import Weights
from workers.steps.quantize.stream.layer import Layer, expert_rows, expert_stack_name
from workers.steps.quantize.stream.passes import StopForward
from workers.steps.quantize.stream.tensors import TORCH_DTYPES, Tensors, bytes_of, read_tensor
from workers.steps.quantize.task import Task


class Decoder:
    def __init__(self, task: Task, weights: Weights) -> None:
        self._source, self._device = task.contents.source, task.device
        self._weights, self._attention = weights, dimensions_of(self._source).attention
        self._targets, self._head = task.targets, task.contents.head
        on_gpu = task.device.type == "cuda"
        # Most CPUs multiply 16-bit matrices many times slower than 32-bit ones.
        self._dtype = task.model_dtype if on_gpu else torch.float32
        config = transformers.AutoConfig.from_pretrained(weights.folder).get_text_config()
        grouped = on_gpu and self._dtype is torch.bfloat16 and torch.cuda.get_device_capability() >= (9, 0)
        experts = (
            {"experts_implementation": "grouped_mm" if grouped else "eager"} if task.context.plan.source.experts else {}
        )
        with init_empty_weights(include_buffers=False):
            self._model = transformers.AutoModel.from_config(config, attn_implementation="sdpa", **experts).eval()
        self._layers = list(self._model.layers)
        self._model.layers = torch.nn.ModuleList(_Recorder(last=layer is self._layers[-1]) for layer in self._layers)
        self._model.rotary_emb.to(self._device)
        self.bytes_per_token = config.hidden_size * self._dtype.itemsize
        self._length = task.tokens.shape[1]
        self._embeddings_loaded = False

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        if not self._embeddings_loaded:
            table = read_tensor(self._weights, self._stored(f"{self._source.language_prefix}embed_tokens.weight"))
            self._model.embed_tokens.load_state_dict({"weight": table.to(self._device)}, assign=True)
            self._embeddings_loaded = True
        embedded: torch.Tensor = self._model.embed_tokens(ids.to(self._device))
        return embedded.to(self._dtype)

    def drop_embeddings(self) -> None:
        """Free the table, and record each layer's masks and rotary tables. Those of one sample fit any batch."""
        one_sample = self.embed(torch.zeros(1, self._length, dtype=torch.long))
        self._model.embed_tokens.to("meta")
        with suppress(StopForward):
            self._model(inputs_embeds=one_sample, use_cache=False)

    def read_layer(self, index: int) -> Tensors:
        """Host tensors under the layer's own names, with experts stacked however the source keeps them."""
        if self._head and index == len(self._layers):
            norm = self._stored(f"{self._source.language_prefix}norm.weight")
            stored_as = {"norm.weight": norm, f"{self._head.projection}.weight": self._weights.locate(self._head)}
            return {name: read_tensor(self._weights, tensor) for name, tensor in stored_as.items()}
        prefix = f"{self._source.layers_prefix}{index}."
        experts = [item for item in self._source.linears if item.layer == index and item.expert is not None]
        state: Tensors = {}
        reads: list[tuple[Tensor, torch.Tensor]] = []
        for name, empty in self._layers[index].state_dict().items():
            parts = [item for item in experts if f"{item.fused_name}.{expert_stack_name(item)}" == prefix + name]
            if sum(part.elements for part in parts) != empty.numel():
                parts = []
            stored = self._stored(parts[0].tensor if parts else prefix + name)
            tensor = torch.empty(empty.shape, dtype=TORCH_DTYPES[stored.dtype], pin_memory=self._device.type == "cuda")
            reads += [(self._weights.locate(part), expert_rows(tensor, part)) for part in parts] or [(stored, tensor)]
            state[name] = tensor
        self._weights.read_into((stored, bytes_of(tensor)) for stored, tensor in reads)
        return state

    @contextmanager
    def loaded(self, index: int, state: Tensors) -> Iterator[Layer]:
        layer = self._empty_layer(index)
        layer.module.load_state_dict(
            {name: value.to(self._device, non_blocking=True).to(self._dtype) for name, value in state.items()},
            assign=True,
        )
        state.clear()
        yield layer
        layer.module.to("meta")

    def _empty_layer(self, index: int) -> Layer:
        targets = self._targets[index]
        if self._head and index == len(self._layers):
            # Only the head's inputs are wanted, so its stand-in does not compute the logits.
            holder = torch.nn.Identity()
            holder.weight = torch.nn.Parameter(torch.empty(self._head.rows, self._head.columns, device="meta"))
            module = torch.nn.Sequential(OrderedDict({"norm": self._model.norm, self._head.projection: holder}))
            return Layer(index, module, {}, None, self._head.name.removesuffix(self._head.projection), targets)
        arguments, prefix = self._model.layers[index].arguments, f"{self._source.layers_prefix}{index}."
        return Layer(index, self._layers[index], arguments, self._attention[index], prefix, targets)

    def _stored(self, name: str) -> Tensor:
        if name not in self._source.files.tensors:
            message = f"The config describes {name}, which the weights lack."
            raise QuantkilnError("missing_weights", message, "Download or save the whole model again.", "model")
        return self._source.files.tensors[name]


class _Recorder(torch.nn.Module):
    """It stands in for a layer, and notes what the model passes to that layer."""

    def __init__(self, last: bool) -> None:
        super().__init__()
        self.last = last
        self.arguments: dict[str, Any] = {}

    def forward(self, hidden_states: torch.Tensor, **arguments: Any) -> torch.Tensor:
        self.arguments = arguments
        if self.last:
            raise StopForward
        return hidden_states
