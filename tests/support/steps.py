"""Plan a spec and run real steps in a workspace, without the service."""

import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from app.core.hardware import Stage
from app.core.model.files import read_header
from app.core.model.folder import folder_reader
from app.core.plan.planner import make_plan
from app.core.plan.types import AcceptedPlan
from app.core.protocol import (
    EVENTS_FILE,
    LOG_FILE,
    REQUEST_FILE,
    RESULT_FILE,
    StepEvent,
    StepRequest,
    StepResult,
    Workspace,
)
from app.core.spec import Spec, parse_spec
from app.hub import locate_model
from workers.steps.catalog import steps_of

ROOT = Path(__file__).parents[2]
SMALL_JOB = {
    "calibration": {"samples": 8, "max_length": 128},
    "verify": {"samples": 4, "max_length": 64},
    "benchmark": None,
}


def plan_of(spec, **inputs):
    spec = spec if isinstance(spec, Spec) else parse_spec(spec)
    source = locate_model(spec.model, spec.revision, token=None, roots=None)
    wrapper = locate_model(spec.wrapper_from, None, token=None, roots=None) if spec.wrapper_from else None
    return make_plan(spec, source, wrapper, **inputs)


def tensor_bytes(folder):
    """Every tensor in a folder's safetensors files, by name."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        data = path.read_bytes()
        for name, tensor in read_header(path.name, len(data), folder_reader(folder)).items():
            tensors[name] = data[tensor.start : tensor.start + tensor.nbytes]
    return tensors


@dataclass
class Build:
    spec: Spec
    plan: AcceptedPlan
    workspace: Workspace
    reports: dict = field(default_factory=dict)

    @classmethod
    def of(cls, spec, folder):
        spec = parse_spec(spec)
        plan = plan_of(spec)
        assert plan.problems == []
        folder.mkdir(parents=True, exist_ok=True)
        return cls(spec, AcceptedPlan.model_validate(plan.model_dump()), Workspace(folder))

    def try_step(self, step, **request_fields):
        folder = self._folder(step)
        folder.mkdir(parents=True, exist_ok=True)
        for stale in (RESULT_FILE, EVENTS_FILE):
            (folder / stale).unlink(missing_ok=True)
        request = StepRequest(
            job_id="job_test",
            spec=self.spec,
            plan=self.plan,
            workspace=self.workspace,
            reports=self.reports,
            **request_fields,
        )
        (folder / REQUEST_FILE).write_text(request.model_dump_json())
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        }
        with (folder / LOG_FILE).open("w") as log:
            command = [sys.executable, "-P", "-m", step.module, folder]
            subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log, check=False)
        assert (folder / RESULT_FILE).exists(), self.log(step)[-4000:]
        result = StepResult.model_validate_json((folder / RESULT_FILE).read_text())
        self.reports |= result.reports
        return result

    def run(self, *steps, **request_fields):
        for step in steps:
            result = self.try_step(step, **request_fields)
            assert result.error is None, f"{step.name}: {result.error}\n{self.log(step)[-4000:]}"
        return self

    def run_stage(self, stage=Stage.QUANTIZE, **request_fields):
        return self.run(*steps_of(stage, self.spec), **request_fields)

    def log(self, step):
        return (self._folder(step) / LOG_FILE).read_text(errors="replace")

    def events(self, step):
        return [
            StepEvent.model_validate_json(line) for line in (self._folder(step) / EVENTS_FILE).read_text().splitlines()
        ]

    def _folder(self, step):
        return self.workspace.root / "steps" / step.name
