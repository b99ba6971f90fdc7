"""transformers' own language model, with weights in only one layer at a time."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

from app.core.errors import QuantkilnError
from app.core.model.anatomy import Linear, Role
from app.core.model.headers import Tensor
from workers.steps.quantize.stream.reading import TORCH_DTYPES, read_into
from workers.steps.quantize.task import Task

State = dict[str, torch.Tensor]
_SLOTS = {"gate_proj": 0, "up_proj": 1}


class StopForward(Exception):  # noqa: N818 - control flow, not an error
    """Ends a forward pass once it has given what was wanted."""


@dataclass(frozen=True)
class Layer:
    index: int
    module: Any
    arguments: dict[str, Any]  # What the model passes to it beside the hidden states.
    prefix: str  # Of its names in the source.
    targets: list[Linear]
    stored_dtype: torch.dtype

    def path(self, linear: Linear) -> str:
        """The submodule that holds a projection. All experts are in one."""
        return (linear.fused_name if linear.role is Role.EXPERTS else linear.name).removeprefix(self.prefix)

    def weight(self, linear: Linear) -> torch.Tensor:
        holder = self.module.get_submodule(self.path(linear))
        if linear.role is Role.EXPERTS:
            return _expert_rows(holder.gate_up_proj if linear.projection in _SLOTS else holder.down_proj, linear)
        weight: torch.Tensor = holder.weight
        return weight

    def expert_names(self, path: str, *projections: str) -> list[list[str]]:
        count = len(self.module.get_submodule(path).down_proj)
        return [[f"{self.prefix}{path}.{index}.{projection}" for projection in projections] for index in range(count)]


class Decoder:
    def __init__(self, task: Task) -> None:
        self._source, self._device = task.contents.source, task.device
        self._folder = task.context.workspace.source
        self._targets = task.contents.quantized
        self._stored_dtype = getattr(torch, task.context.plan.source.dtype)
        on_gpu = task.device.type == "cuda"
        # Most CPUs multiply 16-bit matrices many times slower than 32-bit ones.
        self._dtype = self._stored_dtype if on_gpu else torch.float32
        config = transformers.AutoConfig.from_pretrained(self._folder).get_text_config()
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
            stored = self._stored(f"{self._source.language_prefix}embed_tokens.weight")
            table = torch.empty(stored.shape, dtype=TORCH_DTYPES[stored.dtype])
            read_into(self._folder, [(stored, table)])
            self._model.embed_tokens.load_state_dict({"weight": table.to(self._device)}, assign=True)
            self._embeddings_loaded = True
        embedded: torch.Tensor = self._model.embed_tokens(ids.to(self._device))
        return embedded.to(self._dtype)

    def drop_embeddings(self) -> None:
        """Free the table, and record each layer's masks and rotary tables. One sample's serve any batch."""
        one_sample = self.embed(torch.zeros(1, self._length, dtype=torch.long))
        self._model.embed_tokens.to("meta")
        with suppress(StopForward):
            self._model(inputs_embeds=one_sample, use_cache=False)

    def read_layer(self, index: int) -> State:
        """Host tensors under the layer's own names, with experts stacked however the source keeps them."""
        prefix, tensors = f"{self._source.layers_prefix}{index}.", self._source.files.tensors
        experts = [item for item in self._source.linears if item.layer == index and item.role is Role.EXPERTS]
        state: State = {}
        reads: list[tuple[Tensor, torch.Tensor]] = []
        for name, empty in self._layers[index].state_dict().items():
            stacked = ".experts." in name and prefix + name not in tensors
            parts = [
                item for item in experts if stacked and (item.projection in _SLOTS) == name.endswith("gate_up_proj")
            ]
            complete = sum(part.elements for part in parts) == empty.numel()
            stored = self._stored(parts[0].tensor if complete else prefix + name)
            state[name] = torch.empty(
                empty.shape, dtype=TORCH_DTYPES[stored.dtype], pin_memory=self._device.type == "cuda"
            )
            reads += [(tensors[part.tensor], _expert_rows(state[name], part)) for part in parts] or [
                (stored, state[name])
            ]
        read_into(self._folder, reads)
        return state

    @contextmanager
    def loaded(self, index: int, state: State) -> Iterator[Layer]:
        module = self._layers[index]
        module.load_state_dict(
            {name: value.to(self._device, non_blocking=True).to(self._dtype) for name, value in state.items()},
            assign=True,
        )
        state.clear()
        targets = [linear for linear in self._targets if linear.layer == index]
        prefix = f"{self._source.layers_prefix}{index}."
        yield Layer(index, module, self._model.layers[index].arguments, prefix, targets, self._stored_dtype)
        module.to("meta")

    def _stored(self, name: str) -> Tensor:
        if name not in self._source.files.tensors:
            message = f"The config describes {name}, which the weights lack."
            raise QuantkilnError("missing_weights", message, "Download or save the whole model again.", "model")
        return self._source.files.tensors[name]


def unquantized_twin(layer: Layer) -> Any:
    """A copy of the layer's module that keeps today's weights."""
    configs = {id(part.config): part.config for part in layer.module.modules() if hasattr(part, "config")}
    return copy.deepcopy(layer.module, configs)


def _expert_rows(stack: torch.Tensor, linear: Linear) -> torch.Tensor:
    start = _SLOTS.get(linear.projection, 0) * linear.rows
    return stack[int(linear.name.split(".")[-2]), start : start + linear.rows]


class _Recorder(torch.nn.Module):
    def __init__(self, last: bool) -> None:
        super().__init__()
        self.last = last
        self.arguments: dict[str, Any] = {}

    def forward(self, hidden_states: torch.Tensor, **arguments: Any) -> torch.Tensor:
        self.arguments = arguments
        if self.last:
            raise StopForward
        return hidden_states
