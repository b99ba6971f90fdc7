"""What passes between a worker and the steps that it runs.

A step is started as `python -P -m MODULE STEP_FOLDER`. It reads `request.json` there, appends to `events.jsonl`,
and writes `result.json` last. Libraries flood standard output, so that goes to `log.txt` and carries no protocol.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from app.core.errors import Problem
from app.core.hardware import Gpu
from app.core.plan.types import AcceptedPlan
from app.core.reports import StoredReports
from app.core.spec import Spec

REQUEST_FILE = "request.json"
EVENTS_FILE = "events.jsonl"
RESULT_FILE = "result.json"
LOG_FILE = "log.txt"


@dataclass(frozen=True)
class Workspace:
    """The folder that the steps of one attempt share. Only `checkpoint` and `evidence` outlive it."""

    root: Path

    @property
    def source(self) -> Path:
        """The source model's folder, made by the fetch step. Its weights are links."""
        return self.root / "source"

    @property
    def wrapper(self) -> Path:
        """The folder of the `wrapper_from` model, made in the same way."""
        return self.root / "wrapper"

    @property
    def calibration_tokens(self) -> Path:
        """A NumPy file of token ids, [samples, length]."""
        return self.root / "calibration.npy"

    @property
    def packed(self) -> Path:
        """The quantizer's own output."""
        return self.root / "packed"

    @property
    def checkpoint(self) -> Path:
        """What the user downloads."""
        return self.root / "checkpoint"

    @property
    def evidence(self) -> Path:
        """What the verify stage needs beside the checkpoint: held-out tokens and the original's scores."""
        return self.root / "evidence"

    @property
    def held_out_tokens(self) -> Path:
        """A NumPy file of token ids, [samples, length]."""
        return self.evidence / "held_out.npy"


class StepRequest(BaseModel):
    job_id: str
    spec: Spec
    plan: AcceptedPlan
    workspace: Workspace
    gpus: list[Gpu] = []
    dataset_file: Path | None = None  # The calibration file on this machine, when the spec names an upload or a path.
    resume_folder: Path | None = None  # Outlives a failed attempt at this build. On the workspace's file system.
    vllm: list[str] | None = None  # The command that `serve` is appended to.
    reports: StoredReports = {}  # These come from the job's earlier steps.


class StepEvent(BaseModel):
    type: Literal["progress", "warning"]
    message: str
    done: int | None = None
    total: int | None = None
    seconds_left: float | None = None


class StepResult(BaseModel):
    reports: StoredReports = {}  # They are kept even when the step fails.
    error: Problem | None = None
