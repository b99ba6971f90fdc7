from app.core.hardware import Stage
from workers.runtime.main import main
from workers.steps.catalog import FETCH, Step

MODULE = "tests.support.standin.step"


def steps_of(stage, spec):
    if stage is Stage.VERIFY:
        return [Step("verify", MODULE)]
    names = spec.metadata.get("steps", ["quantize", "audit"])
    secrets = {"fetch": FETCH.secrets}
    return [FETCH if name == "real fetch" else Step(name, MODULE, secrets.get(name, ())) for name in names]


main(steps_of)
