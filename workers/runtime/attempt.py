"""One attempt at one stage: its inputs, its steps in turn, and its outcome."""

import errno
import logging
import re
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from app.core.errors import Problem, QuantkilnError
from app.core.hardware import Stage
from app.core.protocol import StepRequest, Workspace
from app.core.redaction import redact
from app.services.context import Service
from app.services.leases import Lease, Outcome, StoredFiles
from app.services.model_cache import downloading, in_use, snapshots_of
from app.services.planning import is_upload
from app.services.secrets import known_secrets
from app.services.workers import LiveWorker
from workers.runtime.child import DISK_FULL, Launch, run_child
from workers.runtime.environment import device_environment, step_environment
from workers.runtime.reporter import Reporter
from workers.runtime.scratch import Held, attempt_folder, resume_folder
from workers.runtime.sources import MODEL_CHANGED, WeightWatch, copy_dataset
from workers.runtime.transfer import Transfer
from workers.steps.catalog import AUDIT, FETCH, Step

log = logging.getLogger(__name__)


class _InterruptedError(Exception):
    """The job was cancelled, the lease was lost, or the worker is stopping."""


@dataclass(frozen=True)
class Host:
    """What stays the same from one attempt to the next."""

    service: Service
    vllm: list[str] | None
    stopping: threading.Event


class Attempt:
    def __init__(self, host: Host, lease: Lease, steps: Sequence[Step], device_locks: Sequence[int]) -> None:
        self._host, self._lease, self._steps, self._locks = host, lease, steps, list(device_locks)
        self._settings = host.service.settings
        self._builds = lease.stage is Stage.QUANTIZE
        names = [step.name for step in steps]
        self._reporter = Reporter(host.service, lease, [*names, "upload"] if self._builds else ["download", *names])
        self._transfer = Transfer(host.service.store, self._reporter, self._check_wanted, self._settings.retry_seconds)
        self._reports = dict(lease.reports)
        self._secrets = known_secrets(self._settings)
        self._snapshots = snapshots_of([lease.plan.source, lease.plan.wrapper])
        self._resume: Held | None = None

    def run(self, worker: LiveWorker) -> bool:
        """Returns whether the database accepted the outcome."""
        with self._reporter, ExitStack() as cleanup:
            outcome = self._outcome(cleanup)
            tainted = outcome.error is not None and outcome.error.code == MODEL_CHANGED
            if self._resume and (outcome.stored or self._reporter.cancelled or tainted):
                self._resume.keep = False
        return self._reporter.commit(worker, outcome, self._host.stopping)

    def _outcome(self, cleanup: ExitStack) -> Outcome:
        try:
            lease, scratch = self._lease, self._settings.scratch
            own = cleanup.enter_context(attempt_folder(scratch, f"{lease.job_id}-{lease.run_id}"))
            if self._builds:
                name = lease.build_key if lease.spec.reuse else lease.job_id
                self._resume = cleanup.enter_context(resume_folder(scratch, name))
            self._locks += [held.lock for held in (own, self._resume) if held]
            for snapshot in self._snapshots:
                cleanup.enter_context(in_use(snapshot))
            error, stored = self._work(Workspace(own.folder))
            return Outcome(self._reports, error, stored)
        except _InterruptedError:
            return Outcome(self._reports, interrupted=True)
        except QuantkilnError as refusal:
            self._reporter.write(f"{refusal}\n")
            return Outcome(self._reports, refusal.problem)
        except Exception as exception:
            log.exception("The worker failed in %s", self._lease.job_id, extra={"job_id": self._lease.job_id})
            self._reporter.write(redact(traceback.format_exc(), self._secrets))
            if getattr(exception, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                return Outcome(self._reports, DISK_FULL)
            message = f"The worker failed: {redact(repr(exception), self._secrets):.300}"
            return Outcome(self._reports, Problem(code="worker_error", message=message, hint="See the job's log."))

    def _work(self, workspace: Workspace) -> tuple[Problem | None, StoredFiles | None]:
        lease = self._lease
        if lease.stored:
            with self._own_step("download"):
                self._transfer.download(lease.checkpoint_id, lease.stored, workspace)
        dataset_file = self._dataset_file(workspace) if self._builds and self._lease.spec.reads_dataset else None
        error, weights = None, WeightWatch(workspace)
        for index, step in enumerate(self._steps):
            folder = workspace.root / "steps" / f"{index}-{step.name}"
            with downloading(self._snapshots if step.name == FETCH.name else []):
                error = self._run_step(step, workspace, folder, dataset_file)
            if self._builds:
                weights.check()
            if error:
                if step.name != AUDIT.name:  # What fails its audit is still kept, to be looked into.
                    return error, None
                break
        if not self._builds:
            return error, None
        with self._own_step("upload"):
            return error, self._transfer.upload(lease.checkpoint_id, workspace)

    def _run_step(self, step: Step, workspace: Workspace, folder: Path, dataset_file: Path | None) -> Problem | None:
        lease = self._lease
        request = StepRequest(
            job_id=lease.job_id,
            spec=lease.spec,
            plan=lease.plan,
            workspace=workspace,
            gpus=lease.gpus,
            dataset_file=dataset_file,
            resume_folder=self._resume.folder / "saved" if self._resume else None,
            vllm=self._host.vllm,
            reports=self._reports,
        )
        environment = step_environment(self._settings, step.secrets) | device_environment(lease.gpus)
        launch = Launch(step, request, folder, environment, self._locks, self._secrets)
        self._check_wanted()
        self._reporter.begin_step(step.name)
        result = run_child(launch, self._reporter, self._check_wanted)
        self._reports |= result.reports
        self._reporter.end_step(succeeded=result.error is None)
        return result.error

    def _dataset_file(self, workspace: Workspace) -> Path | None:
        name, digest = self._lease.spec.calibration.dataset, self._lease.dataset_digest
        if is_upload(name):
            # Its extension settles what its content leaves open.
            ending = re.search(r"(\.[A-Za-z]{1,10}){0,2}\Z", self._lease.upload_name or "")
            path = workspace.root / f"dataset{ending[0] if ending else ''}"
            self._transfer.download_dataset(name, path, digest)
            return path
        return copy_dataset(Path(name), workspace, digest) if Path(name).is_absolute() else None

    @contextmanager
    def _own_step(self, name: str) -> Iterator[None]:
        self._reporter.begin_step(name)
        yield
        self._reporter.end_step(succeeded=True)

    def _check_wanted(self) -> None:
        if self._reporter.unwanted.is_set() or self._host.stopping.is_set():
            raise _InterruptedError
