import os
import sys

from workers.steps.context import StepContext, run_step
from workers.steps.tokenize.step import tokenize


def main(context: StepContext) -> None:
    if not context.spec.trust_remote_code:
        _hide_torch()
    tokenize(context)


def _hide_torch() -> None:
    """transformers and datasets import torch wherever they find it, which takes seconds. Tokenizers need none."""
    os.environ["USE_TORCH"] = "0"  # datasets heeds this, and transformers 5 does not.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers.utils import is_torch_available

    is_torch_available()  # It keeps its first answer.
    del sys.modules["torch"]  # datasets would take the entry for a loaded torch.


run_step(main)
