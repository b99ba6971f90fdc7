"""Passes of the calibration batches through one layer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from workers.steps.quantize.stream.activations import Activations
from workers.steps.quantize.stream.layer import Layer

Watchers = list[tuple[str, Callable[..., None]]]
"""Each function is called with the positional inputs of the submodule at its path."""


class StopForward(Exception):  # noqa: N818 - This is control flow, not an error.
    """Ends a forward pass once it has given what was wanted."""


class Passes:
    def __init__(self, layer: Layer, hidden: Activations) -> None:
        self._layer, self._hidden = layer, hidden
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

        if paths:
            with self._watching([(path, partial(note, path)) for path in paths]):
                self._layer.module(self._hidden[0][:1], **self._layer.arguments)
        return [group for _, group in groups]

    def keep_attention(self) -> None:
        """Say that the attention's weights are final, so that each batch need go through it only once more."""
        if self._attention_outputs is None and self._layer.attention:
            self._attention_outputs = self._hidden.empty_like()

    def inputs_of(self, path: str, batch: int) -> tuple[torch.Tensor, ...]:
        """Run the layer only as far as a submodule."""
        caught: list[torch.Tensor] = []

        def catch(*inputs: torch.Tensor) -> None:
            caught.extend(inputs)
            raise StopForward

        with self._watching([(path, catch)]), suppress(StopForward):
            self._forward(batch)
        return tuple(caught)

    def observe(self, watchers: Watchers) -> None:
        """Run every batch through the layer, and leave the activations as they are."""
        with self._watching(watchers):
            for batch in self.batches:
                self._forward(batch)

    def propagate(self, watchers: Watchers | None = None, cache: Any = None) -> None:
        """Replace the activations with the layer's outputs. `cache` is given the attention's keys and values."""
        if watchers or cache:  # They would miss the batches that skip the attention because its outputs are kept.
            self._attention_outputs = None
        with self._watching(watchers or []):
            for batch in self.batches:
                self._hidden[batch] = self._forward(batch, {"past_key_values": cache} if cache else {})
        self._attention_outputs = None

    def _forward(self, batch: int, arguments: dict[str, Any] | None = None) -> torch.Tensor:
        with self._attention_kept(batch):
            output: torch.Tensor = self._layer.module(self._hidden[batch], **self._layer.arguments | (arguments or {}))
        return output

    @contextmanager
    def _attention_kept(self, batch: int) -> Iterator[None]:
        outputs, kind = self._attention_outputs, self._layer.attention
        if outputs is None or kind is None:
            yield
            return
        attention = self._layer.module.get_submodule(kind.module)

        def forward(*inputs: Any, **arguments: Any) -> Any:
            if batch not in outputs:
                result = type(attention).forward(attention, *inputs, **arguments)
                outputs[batch] = result[0] if kind.keeps_keys else result
                return result
            return (outputs[batch], None) if kind.keeps_keys else outputs[batch]

        attention.forward = forward
        try:
            yield
        finally:
            del attention.forward

    @contextmanager
    def _watching(self, watchers: Watchers) -> Iterator[None]:
        with ExitStack() as hooks:
            for path, watch in watchers:
                submodule = self._layer.module.get_submodule(path)
                hooks.enter_context(submodule.register_forward_pre_hook(lambda _, inputs, watch=watch: watch(*inputs)))
            yield
