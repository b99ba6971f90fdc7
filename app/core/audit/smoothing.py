"""Undoes the smoothing that a checkpoint records, so that its tensors are held to the usual limits.

The places that a factor must reach come from the family and not from the checkpoint, so one that was missed shows.
"""

from dataclasses import dataclass, field

import numpy as np

from app.core.audit.findings import Findings
from app.core.errors import QuantkilnError
from app.core.model.anatomy import Anatomy
from app.core.model.files import ModelFiles, read_header
from app.core.model.folder import folder_reader
from app.core.model.smoothing import FACTORS_FILE, Rescaling, rescalings_of, sites_of
from app.core.model.weights import Floats, Weights


@dataclass(frozen=True)
class Smoothing:
    factors: dict[str, Floats] = field(default_factory=dict)  # The keys are the names of sites.
    rescalings: dict[str, Rescaling] = field(default_factory=dict)
    norm_offset: float = 0

    def rescaled(self, module: str, weights: Floats, first_row: int = 0) -> Floats:
        """What some rows of a source's matrix become, or a whole norm. The matrix is changed in place."""
        if (rescaling := self.rescalings.get(module)) is None:
            return weights
        if rescaling.inputs:
            weights *= self.factors[rescaling.inputs]
        if rescaling.outputs and weights.ndim == 1:
            return (weights + np.float32(self.norm_offset)) / self.factors[rescaling.outputs] - np.float32(
                self.norm_offset
            )
        if rescaling.outputs:
            weights /= self.factors[rescaling.outputs][first_row : first_row + len(weights), None]
        return weights


def read_smoothing(checkpoint: Weights, source: Anatomy, findings: Findings) -> Smoothing:
    if FACTORS_FILE not in checkpoint.files.sizes:
        findings.add("invalid_smoothing", f"The config says that the model is smoothed, but {FACTORS_FILE} is missing.")
        return Smoothing()
    try:
        tensors = read_header(FACTORS_FILE, checkpoint.files.sizes[FACTORS_FILE], folder_reader(checkpoint.folder))
    except QuantkilnError as error:
        findings.add("invalid_smoothing", error.problem.message)
        return Smoothing()
    sites = {site.name: site for site in sites_of(source)}
    factors = {}
    with Weights(checkpoint.folder, ModelFiles({}, tensors, {})) as stored:
        for name, tensor in tensors.items():
            if name not in sites or (tensor.dtype, tensor.shape) != ("F32", (sites[name].width,)):
                findings.add_tensor("invalid_smoothing", "Smoothing factors fit no place in the source", name)
            elif not (np.isfinite(values := stored.floats(tensor)) & (values > 0)).all():
                findings.add_tensor("invalid_smoothing", "Smoothing factors are not positive and finite", name)
            else:
                factors[name] = values
    return Smoothing(factors, rescalings_of(sites[name] for name in factors), source.family.norm_offset)
