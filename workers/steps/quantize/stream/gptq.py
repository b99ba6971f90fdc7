"""GPTQ on one layer. Each group of modules is calibrated on the output of those quantized before it."""

import torch

from app.core.model.anatomy import Role
from app.core.spec import Gptq
from workers.steps.context import StepContext
from workers.steps.quantize.stream import solver
from workers.steps.quantize.stream.activations import Activations
from workers.steps.quantize.stream.decoder import Layer, unquantized_twin
from workers.steps.quantize.stream.experts import DOWN, GATE_UP, down_inputs, routed_rows
from workers.steps.quantize.stream.hessians import add_product, add_to_hessian, mirrored
from workers.steps.quantize.stream.integer_formats import IntegerFormat, dequantize
from workers.steps.quantize.stream.output import LayerFiles, Packed, unstack
from workers.steps.quantize.stream.passes import Passes

_SOLVE_ELEMENTS = 2**28  # Of weights and Hessians in one call. The solver holds about four float32 copies.


class GptqQuantizer:
    def __init__(self, method: Gptq, context: StepContext, hidden: Activations) -> None:
        self._method, self._context, self._hidden = method, context, hidden
        self._format = IntegerFormat(context.plan.output.format, method.bits)
        # QEP compares with the activations of the unquantized model, so those travel alongside.
        self._original = hidden.copy() if method.qep else None

    def quantize(self, layer: Layer) -> Packed:
        passes = Passes(layer.module, layer.arguments, self._hidden)
        original = None
        if self._original is not None:
            original = Passes(unquantized_twin(layer), layer.arguments, self._original)
            original.keep_attention()
        roles = {layer.path(linear): linear.role for linear in layer.targets}
        packed: Packed = {}
        for group in passes.call_order(set(roles)):
            if Role.ATTENTION not in roles.values():
                passes.keep_attention()
            if roles[group[0]] is Role.EXPERTS:
                packed |= self._quantize_experts(layer, passes, group[0])
            else:
                packed |= self._quantize_group(layer, passes, original, group)
            for path in group:
                del roles[path]
        passes.propagate()
        if original:
            original.propagate()
        return packed

    def replay(self, layer: Layer, files: LayerFiles) -> None:
        if self._original is not None:
            Passes(layer.module, layer.arguments, self._original).propagate()
        saved = files.read(layer.index)
        for linear in layer.targets:
            layer.weight(linear).copy_(self._format.unpack(saved, linear.name, self._hidden.device))
        Passes(layer.module, layer.arguments, self._hidden).propagate()

    def _quantize_group(self, layer: Layer, passes: Passes, original: Passes | None, paths: list[str]) -> Packed:
        """Modules with the same input share a Hessian, so they are solved as one tall matrix."""
        weights = [layer.module.get_submodule(path).weight for path in paths]
        tall = torch.cat(weights).float()
        hessian = tall.new_zeros(tall.shape[1], tall.shape[1])
        if paths[0].endswith(DOWN):  # As in QEP's reference implementation, where correcting it overfits.
            original = None
        drift = torch.zeros_like(hessian) if original else None
        for batch in passes.batches:
            inputs = passes.inputs_of(paths[0], batch)[0].flatten(0, -2)
            add_to_hessian(hessian, inputs)
            if original and drift is not None:
                add_product(drift, original.inputs_of(paths[0], batch)[0].flatten(0, -2) - inputs, inputs)
            del inputs
        hessian = mirrored(hessian)
        if drift is not None:
            tall = solver.qep_shift(tall, hessian, drift, self._method.qep_alpha)

        integers, scales = self._solve(layer, paths[0], tall[None], hessian[None])
        heights = [len(weight) for weight in weights]
        packed: Packed = {}
        for path, weight, *result in zip(
            paths, weights, integers.split(heights, 1), scales.split(heights, 1), strict=True
        ):
            weight.copy_(dequantize(*result)[0])
            packed |= unstack([layer.prefix + path], self._format.pack(*result))
        return packed

    def _quantize_experts(self, layer: Layer, passes: Passes, path: str) -> Packed:
        """Each expert learns from the tokens routed to it, and from a common sample so that none can starve."""
        experts = layer.module.get_submodule(path)
        count, width, inner = experts.down_proj.shape
        gate_up_hessians = torch.zeros(count, width, width, device=self._hidden.device)
        down_hessians = torch.zeros(count, inner, inner, device=self._hidden.device)
        common = -(-2 * max(width, inner) // len(passes.batches))
        for batch in passes.batches:
            tokens, choices, _ = passes.inputs_of(path, batch)
            everyone = torch.linspace(0, len(tokens) - 1, min(common, len(tokens)), device=tokens.device).long()
            for index, rows in enumerate(routed_rows(choices, count)):
                inputs = tokens[torch.cat((rows, everyone))]
                add_to_hessian(gate_up_hessians[index], inputs)
                add_to_hessian(down_hessians[index], down_inputs(experts, index, inputs))

        packed: Packed = {}
        for stack, hessians, projections in (
            (experts.gate_up_proj, gate_up_hessians, GATE_UP),
            (experts.down_proj, down_hessians, DOWN),
        ):
            names = layer.expert_names(path, *projections)
            step = max(_SOLVE_ELEMENTS // (stack[0].numel() + hessians[0].numel()), 1)
            for start in range(0, count, step):
                chunk = slice(start, start + step)
                integers, scales = self._solve(layer, path, stack[chunk].float(), mirrored(hessians[chunk]))
                stack[chunk] = dequantize(integers, scales)
                halves = zip(integers.chunk(len(projections), 1), scales.chunk(len(projections), 1), strict=True)
                for slot, half in enumerate(halves):
                    packed |= unstack([expert[slot] for expert in names[chunk]], self._format.pack(*half))
        return packed

    def _solve(
        self, layer: Layer, path: str, weights: torch.Tensor, hessians: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        stored_as = self._format.scale_dtype(layer.stored_dtype)
        scales = solver.choose_scales(weights, hessians, self._method, stored_as)
        integers, damping = solver.solve(weights, hessians, scales, self._method)
        if damping != solver.DAMPINGS[0]:
            self._context.warn(f"The Hessian of {layer.prefix}{path} needed a damping of {damping} to be inverted.")
        return integers, scales.to(stored_as)
