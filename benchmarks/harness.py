"""Run the quantize and export steps in this process, so that a second run is warm."""

import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

from app.core.plan.planner import make_plan
from app.core.plan.types import AcceptedPlan
from app.core.protocol import REQUEST_FILE, StepRequest, Workspace
from app.core.spec import parse_spec
from app.hub import locate_model
from workers.runtime.machine import find_gpus
from workers.steps.context import StepContext
from workers.steps.export.checkpoint import export
from workers.steps.fetch import fetch
from workers.steps.quantize.step import quantize


def prepare(fields: dict[str, Any], tokens: np.ndarray, folder: Path) -> StepContext:
    calibration = {"samples": len(tokens), "max_length": tokens.shape[1]}
    spec = parse_spec({"calibration": calibration, "verify": None, "benchmark": None, **fields})
    plan = make_plan(spec, locate_model(spec.model, None, token=None, roots=None))
    # A warm-up is too short to calibrate anything, on purpose.
    if problems := [problem.message for problem in plan.problems if problem.code != "too_little_calibration"]:
        raise SystemExit("\n".join(problems))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    accepted = AcceptedPlan.model_validate(plan.model_dump())
    request = StepRequest(job_id="benchmark", spec=spec, plan=accepted, workspace=Workspace(folder), gpus=find_gpus())
    request.resume_folder = folder / "resume"  # As in a job, where each layer is synced to disk.
    (folder / REQUEST_FILE).write_text(request.model_dump_json())
    context = StepContext(folder)
    fetch(context)
    np.save(context.workspace.calibration_tokens, tokens)
    return context


def build(context: StepContext, batch_size: int | None = None) -> float:
    """Seconds from the source's files to the saved checkpoint."""
    started = time.monotonic()
    quantize(context, batch_size)
    export(context)
    return time.monotonic() - started
