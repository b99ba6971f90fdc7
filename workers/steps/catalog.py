"""The steps that make up each stage."""

from dataclasses import dataclass

from app.core.hardware import Stage
from app.core.spec import Spec


@dataclass(frozen=True)
class Step:
    name: str
    module: str
    secrets: tuple[str, ...] = ()  # Environment variables that this step, and no other, is given.


FETCH = Step("fetch", "workers.steps.fetch", secrets=("HF_TOKEN",))
TOKENIZE = Step("tokenize", "workers.steps.tokenize", secrets=("HF_TOKEN",))
BASELINE = Step("baseline", "workers.steps.baseline")
QUANTIZE = Step("quantize", "workers.steps.quantize")
EXPORT = Step("export", "workers.steps.export")
AUDIT = Step("audit", "workers.steps.audit")
VERIFY = Step("verify", "workers.steps.verify")


def steps_of(stage: Stage, spec: Spec) -> list[Step]:
    if stage is Stage.QUANTIZE:
        return [FETCH, TOKENIZE, *([BASELINE] if spec.verify else []), QUANTIZE, EXPORT, AUDIT]
    return [VERIFY]
