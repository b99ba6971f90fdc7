"""Quantize one layer after another, each on the calibration samples as the layers before it have left them."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import torch

from app.core.model.anatomy import Linear, Role
from app.core.model.weights import Weights
from app.core.schemes import Treatment
from workers.steps.quantize.stream import statistics
from workers.steps.quantize.stream.activations import Activations
from workers.steps.quantize.stream.algorithms import gptq, qep, scale_search
from workers.steps.quantize.stream.codecs import codec_for
from workers.steps.quantize.stream.codecs.codec import Codec
from workers.steps.quantize.stream.layer import Layer
from workers.steps.quantize.stream.passes import Passes
from workers.steps.quantize.stream.ranges import Ranges
from workers.steps.quantize.stream.smoother import Smoother
from workers.steps.quantize.stream.stacks import Layout, Stack, layouts_of
from workers.steps.quantize.stream.tensors import Tensors
from workers.steps.quantize.task import Task

_SOLVE_ELEMENTS = 2**28  # This bounds the weights and Hessians in one call. The solver holds about four float32 copies.


class LayerQuantizer:
    """Both of its methods leave the layer's outputs in the activations."""

    def __init__(self, task: Task, source: Weights, hidden: Activations) -> None:
        self._source = source
        self._task, self._hidden, self._treatments = task, hidden, task.contents.treatments
        algorithms = [treatment.algorithm for treatment in task.contents.assignment.treatments]
        # Where nothing learns from earlier errors, activations pass through unquantized weights, as in llm-compressor.
        self._carries_errors = any(algorithm.learns_from_data for algorithm in algorithms)
        # QEP compares with the activations of the unquantized model, so those travel alongside.
        self._original = hidden.copy() if any(algorithm.qep_alpha for algorithm in algorithms) else None

    def quantize(self, layer: Layer) -> Tensors:
        passes, original = Passes(layer, self._hidden), None
        packed = Smoother(self._task, self._source, layer).smooth(passes)
        if self._original is not None:
            original = Passes(layer.twin(), self._original)
            original.keep_attention()
        for layout in layouts_of(item for item in layer.targets if not self._needs_hessian(item)):
            with layer.stacked(layout) as stack:
                packed |= stack.round_to_nearest(self._codec(stack.first), self._task.device, self._carries_errors)
        for modules in self._in_call_order(layer, passes):
            solve = partial(self._solve_dense, original=original) if modules[0].expert is None else self._solve_experts
            packed |= solve(layer, passes, modules)
        ranges = Ranges(self._task, layer)
        passes.propagate(ranges.watchers(), ranges if ranges.cache_scales else None)
        if original:
            original.propagate()
        return packed | ranges.packed()

    def replay(self, layer: Layer, saved: Tensors) -> None:
        """Carry the activations through a layer that an earlier attempt finished."""
        Smoother(self._task, self._source, layer).rescale(saved)
        if self._original is not None:
            Passes(layer, self._original).propagate()
        for linear in layer.targets if self._carries_errors else ():
            names = self._treatments[linear.name].scheme.parts(linear.rows, linear.columns)
            parts = {part: saved[f"{linear.name}.{part}"].to(self._task.device)[None] for part in names}
            layer.weight(linear).copy_(self._codec(linear).unpack(parts)[0])
        Passes(layer, self._hidden).propagate()

    def _in_call_order(self, layer: Layer, passes: Passes) -> Iterator[list[Linear]]:
        """Modules that share an input and a treatment. Each is calibrated on the output of those before it."""
        waiting: defaultdict[str, list[Linear]] = defaultdict(list)
        for linear in filter(self._needs_hessian, layer.targets):
            waiting[layer.path(linear)].append(linear)
        for paths in passes.call_order(set(waiting)):
            if all(modules[0].role is not Role.ATTENTION for modules in waiting.values()):
                passes.keep_attention()
            alike: defaultdict[Treatment, list[Linear]] = defaultdict(list)
            for path in paths:
                modules = waiting.pop(path)
                alike[self._treatments[modules[0].name]] += modules
            yield from alike.values()

    def _solve_dense(self, layer: Layer, passes: Passes, modules: list[Linear], original: Passes | None) -> Tensors:
        """The modules share a Hessian, so they are solved as one tall matrix."""
        first, path = modules[0], layer.path(modules[0])
        alpha = self._treatments[first.name].algorithm.qep_alpha
        original = original if alpha and qep.applies_to(first) else None
        hessian = torch.zeros(first.columns, first.columns, device=self._task.device)
        drift = torch.zeros_like(hessian) if original else None
        for batch in passes.batches:
            inputs = passes.inputs_of(path, batch)[0].flatten(0, -2)
            statistics.add_to_hessian(hessian, inputs)
            if original and drift is not None:
                statistics.add_product(drift, original.inputs_of(path, batch)[0].flatten(0, -2) - inputs, inputs)
            del inputs
        hessian = statistics.mirrored(hessian)
        with layer.stacked([modules]) as stack:
            tall = stack.weights[0].float()
            if drift is not None:
                tall, damping = qep.shifted(tall, hessian, drift, alpha)
                self._report_damping(first, damping)
            return self._solve(stack, tall[None], hessian[None])

    def _solve_experts(self, layer: Layer, passes: Passes, modules: list[Linear]) -> Tensors:
        experts = layer.holder(modules[0])
        count, width, inner = experts.down_proj.shape
        gate_up, down = (torch.zeros(count, side, side, device=self._task.device) for side in (width, inner))
        for batch in passes.batches:
            tokens, choices, _ = passes.inputs_of(layer.path(modules[0]), batch)
            for index, inputs in enumerate(statistics.expert_samples(experts, tokens, choices, len(passes.batches))):
                statistics.add_to_hessian(gate_up[index], inputs)
                statistics.add_to_hessian(down[index], statistics.down_inputs(experts, index, inputs))
        packed: Tensors = {}
        for layout in layouts_of(modules):
            hessians = down if _is_down(layout) else gate_up
            with layer.stacked(layout) as stack:
                for span, chunk in stack.chunks(_SOLVE_ELEMENTS, hessians[0].numel()):
                    packed |= self._solve(chunk, chunk.weights.float(), statistics.mirrored(hessians[span]))
        return packed

    def _solve(self, stack: Stack, weights: torch.Tensor, hessians: torch.Tensor) -> Tensors:
        algorithm, codec = self._treatments[stack.first.name].algorithm, self._codec(stack.first)
        grid = scale_search.best_grid(weights, hessians, codec) if algorithm.scale_search else codec.usual_grid(weights)
        if algorithm.solver == "gptq":
            weights, damping = gptq.solve(weights, hessians, codec, grid, algorithm.act_order)
            self._report_damping(stack.first, damping)
        return stack.encode(codec, weights, grid, overwrite=True)

    def _report_damping(self, linear: Linear, damping: float) -> None:
        if damping != statistics.USUAL_DAMPING:
            self._task.context.warn(f"The Hessian of {linear.fused_name} needed a damping of {damping} to be inverted.")

    def _needs_hessian(self, linear: Linear) -> bool:
        return self._treatments[linear.name].algorithm.needs_hessian

    def _codec(self, linear: Linear) -> Codec:
        return codec_for(self._treatments[linear.name].scheme, self._task.model_dtype)


def _is_down(layout: Layout) -> bool:
    return layout[0][0].in_vllm.split == "row"
