"""The steps that make up each stage."""

import re
from dataclasses import dataclass, replace

from app.core.hardware import Stage
from app.core.spec import Spec
from app.core.spec.publish import PUBLISH_TOKEN_VARIABLE

_LOCAL_DATA = re.compile(r"builtin:|/|ds_[^/]*$")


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
PUBLISH = Step("publish", "workers.steps.publish", secrets=(PUBLISH_TOKEN_VARIABLE,))


def steps_of(stage: Stage, spec: Spec) -> list[Step]:
    if stage is Stage.QUANTIZE:
        # A tokenizer may run the model's own code, so it gets the token only to stream a data set from the Hub.
        tokenize = replace(TOKENIZE, secrets=()) if _LOCAL_DATA.match(spec.calibration.dataset) else TOKENIZE
        return [FETCH, *[tokenize] * spec.reads_dataset, *([BASELINE] if spec.verify else []), QUANTIZE, EXPORT, AUDIT]
    wanted = {
        FETCH: spec.needs_original,
        VERIFY: spec.verify or spec.benchmark or spec.evaluate,
        PUBLISH: spec.publish,
    }
    return [step for step, needed in wanted.items() if needed]
