from app.core.hardware import Stage
from workers.runtime.main import main
from workers.steps.catalog import Step

MODULE = "tests.support.standin.step"


def steps_of(stage, spec):
    if stage is Stage.VERIFY:
        return [Step("verify", MODULE)]
    names = spec.metadata.get("steps", ["quantize", "audit"])
    return [Step(name, MODULE, secrets=("HF_TOKEN",) if name == "fetch" else ()) for name in names]


main(steps_of)
