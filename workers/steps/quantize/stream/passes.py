"""Passes of the calibration batches through one layer."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from workers.steps.quantize.stream.activations import Activations
from workers.steps.quantize.stream.decoder import StopForward

Watcher = Callable[..., None]
"""Called with a submodule's positional inputs."""


class Passes:
    def __init__(self, module: Any, arguments: dict[str, Any], hidden: Activations) -> None:
        self._module, self._arguments, self._hidden = module, arguments, hidden
        self.attention_path = "linear_attn" if hasattr(module, "linear_attn") else "self_attn"
        self._attention_outputs: Activations | None = None

    @property
    def batches(self) -> range:
        return range(len(self._hidden))

    def call_order(self, paths: set[str]) -> list[list[str]]:
        """The submodules in the order that they run, grouped where they are given the very same tensor."""
        groups: list[tuple[torch.Tensor | None, list[str]]] = []

        def note(path: str, tensor: torch.Tensor, *routing: torch.Tensor) -> None:
            for seen, group in groups:
                if seen is tensor and not routing:
                    return group.append(path)
            return groups.append((None if routing else tensor, [path]))

        with self._watching({path: lambda *inputs, path=path: note(path, *inputs) for path in paths}):
            self._module(self._hidden[0][:1], **self._arguments)
        return [group for _, group in groups]

    def keep_attention(self) -> None:
        """The attention's weights are final, so each batch goes through it once more at most."""
        if self._attention_outputs is None:
            self._attention_outputs = self._hidden.empty_like()

    def inputs_of(self, path: str, batch: int) -> tuple[torch.Tensor, ...]:
        """Run the layer only as far as a submodule."""
        caught: list[torch.Tensor] = []

        def catch(*inputs: torch.Tensor) -> None:
            caught.extend(inputs)
            raise StopForward

        with self._watching({path: catch}), suppress(StopForward):
            self._forward(batch)
        return tuple(caught)

    def propagate(self, watchers: Mapping[str, Watcher] | None = None) -> None:
        """Replace the activations with the layer's outputs."""
        with self._watching(watchers or {}):
            for batch in self.batches:
                self._hidden[batch] = self._forward(batch)
        self._attention_outputs = None

    def _forward(self, batch: int) -> torch.Tensor:
        with self._attention_kept(batch):
            output: torch.Tensor = self._module(self._hidden[batch], **self._arguments)
        return output

    @contextmanager
    def _attention_kept(self, batch: int) -> Iterator[None]:
        outputs, attention = self._attention_outputs, self._module.get_submodule(self.attention_path)
        if outputs is None:
            yield
            return
        returns_pair = self.attention_path == "self_attn"

        def forward(*inputs: Any, **arguments: Any) -> Any:
            if batch not in outputs:
                result = type(attention).forward(attention, *inputs, **arguments)
                outputs[batch] = result[0] if returns_pair else result
                return result
            return (outputs[batch], None) if returns_pair else outputs[batch]

        attention.forward = forward
        try:
            yield
        finally:
            del attention.forward

    @contextmanager
    def _watching(self, watchers: Mapping[str, Watcher]) -> Iterator[None]:
        with ExitStack() as hooks:
            for path, watch in watchers.items():
                submodule = self._module.get_submodule(path)
                hooks.enter_context(submodule.register_forward_pre_hook(lambda _, inputs, watch=watch: watch(*inputs)))
            yield
