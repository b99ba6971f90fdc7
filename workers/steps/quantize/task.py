"""What every backend is given, and what it gives back."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from app.core.model.anatomy import Linear
from app.core.model.contents import Contents
from app.core.model.dimensions import dimensions_of
from app.core.model.memory import activation_bytes_per_token, working_set
from app.core.model.positions import Position, position_of
from workers.steps.contents import planned_contents
from workers.steps.context import StepContext

_CPU_BATCH_TOKENS = 2048  # Larger batches only leave the cache.
_GPU_BATCH_TOKENS = 65_536  # Larger ones are no faster.
_SHARE_OF_FREE_MEMORY = 0.6


@dataclass(frozen=True)
class Task:
    context: StepContext
    contents: Contents
    tokens: torch.Tensor  # They are [samples, length]. A build that needs no calibration has no samples.
    device: torch.device
    batch_size: int
    spare_bytes: int = 0  # The GPU has this much beyond what a batch and a layer need.

    @property
    def model_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.context.plan.source.dtype)
        return dtype

    @cached_property
    def targets(self) -> dict[int, list[Linear]]:
        """The modules to quantize in each layer. The output head counts as one more layer, after the last."""
        targets: dict[int, list[Linear]] = {index: [] for index in range(self.context.plan.source.layers)}
        for linear in self.contents.quantized:
            targets.setdefault(self.context.plan.source.layers if linear.layer is None else linear.layer, []).append(
                linear
            )
        return targets

    @property
    def planned(self) -> dict[Position | None, str]:
        """The source's name of each module to quantize."""
        return {position_of(linear.name): linear.name for linear in self.contents.quantized}

    def layers_done(self, count: int) -> None:
        total = self.context.plan.source.layers
        self.context.progress("Quantizing layers", min(count, total), total)


@dataclass(frozen=True)
class Outcome:
    packages: tuple[str, ...]
    rounded_to_nearest: list[str] = field(default_factory=list)  # These are the source's names.
    batch_size: int | None = None  # It is set when the backend did not keep the task's.
    resumed_layers: int | None = None
    activations_on_device: bool | None = None


def prepare_task(context: StepContext, batch_size: int | None = None) -> Task:
    contents = planned_contents(context)
    tokens = torch.empty(0, context.spec.calibration.max_length, dtype=torch.int64)
    if contents.assignment.needs_calibration:
        tokens = torch.from_numpy(np.load(context.workspace.calibration_tokens).astype(np.int64))
    samples, length = tokens.shape
    if context.request.gpus and not torch.cuda.is_available():
        context.warn(f"The worker has a GPU, but torch {torch.__version__} cannot use it. Quantizing on the CPU.")
    if not (context.request.gpus and torch.cuda.is_available()):
        return Task(
            context,
            contents,
            tokens,
            torch.device("cpu"),
            batch_size or _batch_size(_CPU_BATCH_TOKENS, samples, length),
        )
    free, total = torch.cuda.mem_get_info()
    free = min(free, int(total * torch.cuda.get_per_process_memory_fraction()))
    spare = free - working_set(contents)
    per_token = activation_bytes_per_token(contents.source, dimensions_of(contents.source))
    budget = min(_GPU_BATCH_TOKENS, int(spare * _SHARE_OF_FREE_MEMORY) // per_token)
    batch_size = batch_size or _batch_size(budget, samples, length)
    return Task(context, contents, tokens, torch.device("cuda", 0), batch_size, spare - batch_size * length * per_token)


def _batch_size(token_budget: int, samples: int, length: int) -> int:
    """A power of two, so that small changes in free memory do not change the result."""
    return min(samples, 1 << (max(token_budget // length, 1).bit_length() - 1))
