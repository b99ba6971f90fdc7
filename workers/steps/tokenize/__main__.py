import sys

from workers.steps.context import StepContext, run_step
from workers.steps.tokenize.step import tokenize


def main(context: StepContext) -> None:
    if not context.spec.trust_remote_code:
        # transformers and datasets import torch wherever they find it, which takes seconds. Tokenizers need none.
        sys.modules["torch"] = None  # type: ignore[assignment]
    tokenize(context)


run_step(main)
