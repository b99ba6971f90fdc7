"""A seeded property test of the job's state machine, on the real database code, with workers that do anything."""

from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from sqlalchemy import delete, select

from app.core.spec import parse_spec
from app.core.states import NEXT_STATUSES, JobStatus, RunStatus, Verdict
from app.db.models import Artifact, Checkpoint, Event, Job, StageRun
from app.services import artifacts, jobs, leases
from app.services.admission import accept_spec
from app.services.errors import ConflictError
from app.services.garbage import CHECKPOINTS, collect_garbage
from tests.support.kiln import NO_NEWS, open_kiln

OPEN = (RunStatus.QUEUED, RunStatus.RUNNING)
ENDINGS = ["success"] * 4 + ["step_crashed", "audit_failed", "hub_unavailable", "checkpoint_corrupted", "stop", "reap"]
picks = st.integers(0, 99)


def machine_on(kiln, seen):
    db = kiln.service.db
    workers = [kiln.add_worker(pool) for pool in ("quantize", "verify")]
    variants = [{"verify": verify, "reuse": reuse} for verify in ({}, None) for reuse in (True, False)]
    builds = [accept_spec(kiln.service, parse_spec(kiln.spec(**fields))) for fields in variants]

    class Jobs(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.jobs, self.held, self.ended, self.final, self.cancelled = [], [], [], {}, set()
            with db.write() as session:
                for table in (Artifact, Checkpoint, Job):
                    session.execute(delete(table))

        @initialize(build=st.sampled_from(builds))
        def start(self, build):
            self.submit(build)

        @precondition(lambda self: len(self.jobs) < 5)
        @rule(build=st.sampled_from(builds))
        def submit(self, build):
            with db.write() as session:
                self.jobs.append(jobs.create_job(session, build).id)

        @rule()
        def claim(self):
            self.held += filter(None, map(kiln.claim, workers))

        @precondition(lambda self: self.held)
        @rule(pick=picks, ending=st.sampled_from(ENDINGS))
        def end_attempt(self, pick, ending):
            self.ended.append(lease := self.held.pop(pick % len(self.held)))
            kiln.reap(lease)  # Its lease has not run out, so this must do nothing.
            assert kiln.heartbeat(lease) == (lease.job_id in self.cancelled)
            if ending == "reap":
                kiln.expire(lease)
                kiln.reap(lease)
            elif ending == "stop":
                with db.write() as session:
                    outcome = leases.Outcome({}, interrupted=True)
                    leases.finish(session, kiln.settings, workers[0], lease, NO_NEWS, outcome)
            else:
                kiln.finish(workers[0], lease, None if ending == "success" else ending)

        @precondition(lambda self: self.ended)
        @rule(pick=picks)
        def write_with_an_ended_lease(self, pick):
            lease = self.ended[pick % len(self.ended)]
            for write in (kiln.heartbeat, lambda lease: kiln.finish(workers[0], lease, "step_crashed")):
                with pytest.raises(leases.LeaseLostError):
                    write(lease)

        @rule(pick=picks, action=st.sampled_from(["cancel", "retry", "delete", "collect"]))
        def act_as_a_user(self, pick, action):
            job_id = self.jobs[pick % len(self.jobs)]
            with suppress(ConflictError):
                if action == "collect":
                    collect_garbage(kiln.service)
                elif action == "retry":
                    self.jobs.append(jobs.retry_job(kiln.service, job_id))
                    assert job_id in self.final
                elif action == "cancel":
                    with db.write() as session:
                        jobs.cancel_job(session, job_id)
                    self.cancelled.add(job_id)
                else:
                    with db.write() as session:
                        if artifact := session.get_one(Job, job_id).artifact:
                            artifacts.delete_artifact(session, artifact.id)
                            assert job_id in self.final

        @invariant()
        def every_job_is_sound(self):
            with db.read() as session:
                running = session.scalars(select(StageRun.id).where(StageRun.status == RunStatus.RUNNING))
                assert set(running) == {lease.run_id for lease in self.held}
                for job in session.scalars(select(Job)):
                    self._check(job)
                for checkpoint in session.scalars(select(Checkpoint)):
                    assert (kiln.service.store.root / CHECKPOINTS / checkpoint.id).is_dir()

        def _check(self, job):
            seen.update((job.status, *(f"run {run.status}" for run in job.runs)))
            assert sum(run.status in OPEN for run in job.runs) == (not job.status.is_final)
            assert (job.finished_at is not None) == (job.verdict is not Verdict.PENDING) == job.status.is_final
            assert (job.error is not None) == (job.status is JobStatus.FAILED)
            done = [run.stage for run in job.runs if run.status in (RunStatus.SUCCEEDED, RunStatus.REUSED)]
            assert done == ["quantize", "verify"][: len(done)]
            assert (job.verdict is Verdict.VERIFIED) == ("verify" in done)
            if job.status is JobStatus.SUCCEEDED:
                assert len(done) == (2 if job.spec["verify"] else 1)
                assert job.reports["audit"]["passed"]
            for stage in ("quantize", "verify"):
                losses = sum(run.stage == stage and run.status is RunStatus.LOST for run in job.runs)
                assert losses < kiln.settings.max_attempts
            if job.status.is_final:
                assert (job.status is JobStatus.CANCELLED) == (job.id in self.cancelled)
            if job.status.is_final or job.id in self.final:
                ending = job.status, job.verdict, job.finished_at
                assert self.final.setdefault(job.id, ending) == ending

        def teardown(self):
            """Whatever went before, healthy workers bring every job to an end, by the allowed moves."""
            while self.claim() or self.held:
                self.end_attempt(0, "success")
            self.every_job_is_sound()
            assert self.final.keys() == set(self.jobs)
            with db.read() as session:
                for job_id in self.jobs:
                    events = select(Event.type).where(Event.job_id == job_id, Event.type.startswith("job."))
                    path = [JobStatus(kind.removeprefix("job.")) for kind in session.scalars(events.order_by(Event.id))]
                    assert (path[0], path[-1]) == (JobStatus.QUEUED, self.final[job_id][0])
                    assert all(after in NEXT_STATUSES[before] for before, after in pairwise(path))

    return Jobs


@pytest.mark.slow
def test_no_order_of_events_breaks_a_job(tmp_path, database_url):
    seen = set()
    seeded = settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=25,
        stateful_step_count=30,
        suppress_health_check=list(HealthCheck),
    )
    with open_kiln(tmp_path, database_url=database_url, retry_seconds=0, max_attempts=2) as kiln:
        run_state_machine_as_test(machine_on(kiln, seen), settings=seeded)
    assert seen == {*JobStatus, *(f"run {status}" for status in RunStatus)}
