"""Smooth one layer: watch its inputs, choose a factor for each channel, and move the factors between its weights."""

from functools import partial

import torch

from app.core.model.anatomy import Linear
from app.core.model.smoothing import FACTORS_PART, Rescaling, Site, rescalings_of
from app.core.model.weights import Weights
from app.core.schemes import Treatment
from app.core.schemes.scheme import ceil_div
from workers.steps.quantize.stream import statistics
from workers.steps.quantize.stream.algorithms.smoothing import awq_factors, smoothquant_factors
from workers.steps.quantize.stream.codecs import codec_for
from workers.steps.quantize.stream.layer import Layer
from workers.steps.quantize.stream.passes import Passes, Watchers
from workers.steps.quantize.stream.tensors import Tensors, read_tensor
from workers.steps.quantize.task import Task

_AWQ_ROWS = 4096  # AWQ judges its candidates on an even sample of so many of the rows that read an input.


class Smoother:
    def __init__(self, task: Task, source: Weights, layer: Layer) -> None:
        self._task, self._source, self._layer = task, source, layer
        self._sites = [site for site in task.contents.sites if site.consumers[0].layer == layer.index]
        self._seen: dict[str, torch.Tensor] = {}  # For each site, this holds a Hessian or each channel's peak.

    def smooth(self, passes: Passes) -> Tensors:
        """Rescale the layer. The result holds the factors, and the unquantized tensors that took one."""
        if not self._sites:
            return {}
        passes.observe(self._watchers(len(passes.batches)))
        factors = {f"{site.name}.{FACTORS_PART}": self._choose(site).cpu() for site in self._sites}
        return factors | self.rescale(factors)

    def rescale(self, saved: Tensors) -> Tensors:
        """Apply the factors among `saved` to the layer, and return the unquantized tensors that they change."""
        linears = {linear.name: linear for site in self._sites for linear in (*site.consumers, site.producer) if linear}
        rewritten: Tensors = {}
        for module, rescaling in rescalings_of(self._sites).items():
            if linear := linears.get(module):
                weight = self._layer.weight(linear)
            else:
                weight = self._layer.module.get_submodule(module.removeprefix(self._layer.prefix)).weight
            if module in self._task.contents.methods:
                weight.copy_(_rescaled(weight, rescaling, saved).to(self._task.model_dtype))
                continue
            # The layer may hold it in another type than the checkpoint does, so it is read again.
            stored = self._stored(module)
            offset = 0 if linear else self._task.contents.source.family.norm_offset
            rewritten[f"{module}.weight"] = (_rescaled(stored.float() + offset, rescaling, saved) - offset).to(
                stored.dtype
            )
            weight.copy_(rewritten[f"{module}.weight"])
        return rewritten

    def _watchers(self, batches: int) -> Watchers:
        layer = self._layer
        # An expert's own site is known by the expert's number.
        in_experts = {site.producer.expert: site for site in self._sites if site.producer}
        in_experts.pop(None, None)
        watchers: Watchers = [
            (layer.path(self._smoothed(site)[0]), partial(self._note, site))
            for site in self._sites
            if site.producer is None or site.producer.expert is None
        ]

        def note_experts(tokens: torch.Tensor, choices: torch.Tensor, _: torch.Tensor) -> None:
            experts = layer.holder(in_experts[0].consumers[0])
            for index, inputs in enumerate(statistics.expert_samples(experts, tokens, choices, batches)):
                self._note(in_experts[index], statistics.down_inputs(experts, index, inputs))

        return [*watchers, (layer.path(in_experts[0].consumers[0]), note_experts)] if in_experts else watchers

    def _note(self, site: Site, inputs: torch.Tensor, *routing: torch.Tensor) -> None:
        inputs = inputs.flatten(0, -2)
        if self._treatment(site).algorithm.smoothing == "awq":
            if site.name not in self._seen:
                self._seen[site.name] = torch.zeros(site.width, site.width, device=inputs.device)
            statistics.add_to_hessian(self._seen[site.name], inputs)
        else:
            peaks = inputs.abs().amax(0).float()
            self._seen[site.name] = torch.maximum(self._seen.get(site.name, peaks), peaks)

    def _choose(self, site: Site) -> torch.Tensor:
        treatment, seen = self._treatment(site), self._seen.pop(site.name)
        weights = torch.cat([self._layer.weight(linear) for linear in self._smoothed(site)])
        if treatment.algorithm.smoothing == "awq":
            codec = codec_for(treatment.scheme, self._task.model_dtype)
            factors = awq_factors(statistics.mirrored(seen), weights[:: ceil_div(len(weights), _AWQ_ROWS)], codec)
        else:
            factors = smoothquant_factors(seen, weights, treatment.algorithm.smoothing_strength)
        return factors if site.producer else self._as_the_norm_holds_them(site, factors.cpu())

    def _as_the_norm_holds_them(self, site: Site, factors: torch.Tensor) -> torch.Tensor:
        """A 16-bit norm cannot take just any factor, so its readers get the one that it really takes."""
        stored, offset = self._stored(site.name), self._task.contents.source.family.norm_offset
        gains = stored.float() + offset
        taken = gains / ((gains / factors - offset).to(stored.dtype).float() + offset)
        return torch.where(taken.isfinite() & (taken > 0), taken, 1)

    def _smoothed(self, site: Site) -> list[Linear]:
        """The readers for whose sake a site is smoothed. Where their algorithms differ, the first decides."""
        treatments = self._task.contents.treatments
        wanted = self._treatment(site)
        return [linear for linear in site.consumers if treatments.get(linear.name) == wanted]

    def _treatment(self, site: Site) -> Treatment:
        treatments = (self._task.contents.treatments.get(linear.name) for linear in site.consumers)
        return next(treatment for treatment in treatments if treatment and treatment.algorithm.smoothing)

    def _stored(self, module: str) -> torch.Tensor:
        return read_tensor(self._source, self._source.tensors[f"{module}.weight"])


def _rescaled(weight: torch.Tensor, rescaling: Rescaling, saved: Tensors) -> torch.Tensor:
    result = weight.float()
    if rescaling.inputs:
        result = result * saved[f"{rescaling.inputs}.{FACTORS_PART}"].to(weight.device)
    if rescaling.outputs:
        factors = saved[f"{rescaling.outputs}.{FACTORS_PART}"].to(weight.device)
        result = result / (factors if weight.ndim == 1 else factors[:, None])
    return result
