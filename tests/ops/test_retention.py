"""Retention of artifacts, of the Hub cache and of scratch folders."""

import hashlib
import json
import os
import time
from datetime import timedelta

import pytest

from app.db.base import utcnow
from app.db.models import Job
from app.services.garbage import collect_garbage
from app.services.housekeeping import chores
from app.services.model_cache import Snapshot, downloading, in_use, prune_models
from app.services.retention import expire_artifacts, remove_stale_uploads
from tests.support.deployment import Deployment
from tests.support.hub_history import REPO, HubWithHistory
from tests.support.hub_server import running_hub
from tests.support.kiln import open_kiln
from tests.support.servers import wait_for
from workers.runtime.scratch import attempt_folder, resume_folder, sweep_scratch


def age(days, *paths):
    for path in paths:
        os.utime(path, (time.time() - days * 86_400,) * 2)


def ended(kiln, days, **fields):
    job = kiln.finished_job(**fields)
    with kiln.service.db.write() as session:
        session.get_one(Job, job["id"]).finished_at = utcnow() - timedelta(days=days)
    return job


def test_by_default_no_artifact_is_ever_deleted(kiln):
    job = ended(kiln, 10_000)
    for chore in chores():
        chore.run(kiln.service)
    assert kiln.client.get(f"/v1/artifacts/{job['artifact']['id']}/archive").status_code == 200


def test_old_artifacts_go_and_their_jobs_stay(tmp_path, database_url):
    with open_kiln(tmp_path, database_url=database_url, keep_artifacts_days=7) as kiln:
        old, shared = ended(kiln, 8, calibration={"seed": 1}), ended(kiln, 8)
        young = ended(kiln, 6, reuse=True)
        assert young["artifact"]["built_by"] == shared["id"]
        unfinished = kiln.submit()
        kiln.work("quantize")
        due = {job["artifact"]["id"] for job in (old, shared)}

        assert expire_artifacts(kiln.service, dry_run=True).keys() == due
        assert kiln.job(old["id"])["artifact"]
        next(chore for chore in chores() if chore.run is expire_artifacts).run(kiln.service)
        collect_garbage(kiln.service)

        assert [kiln.job(job["id"])["artifact"] for job in (old, shared)] == [None, None]
        assert kiln.job(old["id"])["reports"] == old["reports"]
        assert "by retention, after 7 days" in kiln.events(old["id"])[-1]["message"]
        for artifact in (young["artifact"], kiln.job(unfinished)["artifact"]):
            assert kiln.client.get(f"/v1/artifacts/{artifact['id']}/archive").status_code == 200
        assert len(list(kiln.settings.home.glob("store/checkpoints/*"))) == 2


def test_only_stale_uploads_are_removed(kiln):
    stale, slow = (kiln.settings.home / f"upload-{name}" for name in ("stale", "slow"))
    for folder in (stale, slow):
        folder.mkdir()
        (folder / "data").touch()
    age(4, stale, stale / "data", slow)
    remove_stale_uploads(kiln.service)
    assert list(kiln.settings.home.glob("upload-*")) == [slow]


def test_scratch_loses_leftovers_and_old_layers_but_nothing_in_use(tmp_path):
    for name in ("job_killed-1", "resume/old", "resume/young", "resume/held", "notes"):
        (tmp_path / name / "saved").mkdir(parents=True)
        (tmp_path / name / "saved" / "layer-0000.safetensors").touch()
    with attempt_folder(tmp_path, "job_running-2"), resume_folder(tmp_path, "held"):
        age(6, *(tmp_path / name for name in ("resume/old", "resume/held", "job_running-2", "notes")))
        age(4, tmp_path / "resume/young")
        sweep_scratch(tmp_path, resume_days=5)
        left = {path.name for pattern in ("*", "resume/*") for path in tmp_path.glob(pattern)}
    assert left == {"job_running-2", "resume", "held", "young", "notes"}


def save(snapshot, **files):
    """As the Hub's client lays files out."""
    blobs = snapshot.cache / snapshot.repository / "blobs"
    for folder in (blobs, snapshot.folder):
        folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (blob := blobs / hashlib.sha1(content).hexdigest()).write_bytes(content)
        (snapshot.folder / name).symlink_to(f"../../blobs/{blob.name}")


def used(snapshot, days_ago, **downloaded):
    with in_use(snapshot), downloading([snapshot]):
        save(snapshot, **downloaded)
    age(days_ago, snapshot.record)
    return snapshot


@pytest.fixture
def model(tmp_path):
    return lambda name, commit="a": Snapshot(tmp_path, f"models--acme--{name}", commit * 40)


def test_an_unused_download_is_deleted(model, tmp_path):
    old, young = used(model("old"), 31, weights=b"12345"), used(model("young"), 29, weights=b"12345")
    again = used(used(model("again"), 99, weights=b"12345"), 0)
    assert prune_models(tmp_path, 30, None, dry_run=True) == {f"acme/old@{old.commit}": 5}
    assert old.folder.exists()
    assert prune_models(tmp_path, 30, None) == {old.name: 5}
    assert {path.name for path in tmp_path.glob("models--*")} == {young.repository, again.repository}


@pytest.mark.parametrize("case", ["was there", "partly there", "added to", "named by a branch", "downloaded again"])
def test_what_someone_else_downloaded_is_never_deleted(model, tmp_path, case):
    theirs = model("theirs")
    if "there" in case:
        save(theirs, config=b"{}")
    used(theirs, 999, **({} if case == "was there" else {"weights": b"12345"}))
    if case == "added to":
        save(theirs, gguf=b"678")
    elif case == "named by a branch":
        (tmp_path / theirs.repository / "refs").mkdir()
        (tmp_path / theirs.repository / "refs" / "main").write_text(theirs.commit)
    elif case == "downloaded again":
        os.utime(theirs.folder / "weights", (1, 1), follow_symlinks=False)
    before = set(tmp_path.rglob("*"))
    assert prune_models(tmp_path, 30, 0) == {}
    assert set(tmp_path.rglob("*")) == before


def test_files_that_someone_elses_revision_shares_stay(model, tmp_path):
    save(theirs := model("one", "b"), config=b"{}")
    ours = used(model("one"), 31, config=b"{}", weights=b"12345")
    assert prune_models(tmp_path, 30, None).keys() == {ours.name}
    assert [blob.read_bytes() for blob in tmp_path.glob("*/blobs/*")] == [(theirs.folder / "config").read_bytes()]


def test_over_the_size_limit_the_least_recently_used_go_but_none_in_use(model, tmp_path):
    busy, *others = (used(model(f"m{days}"), days, weights=bytes(10)) for days in (4, 3, 2, 1))
    with in_use(busy):
        age(99, busy.record)
        assert list(prune_models(tmp_path, 30, 25)) == [snapshot.name for snapshot in others[:2]]


class DownloadableHub(HubWithHistory):
    def answer(self, method, path, query, headers, body):
        sha = self.refs["main"]
        if "/tree/" in path:
            files = self.commits[sha].items()
            return (
                200,
                [{"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()} for n, c in files],
                {},
            )
        status, content, headers = super().answer(method, path, query, headers, body)
        if isinstance(content, bytes):
            headers = {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        return status, content, headers


@pytest.mark.slow
def test_a_workers_real_download_is_recorded_and_pruned(tmp_path):
    with (
        running_hub(DownloadableHub) as hub,
        Deployment(tmp_path, **hub.environment(tmp_path / "hf"), HF_HUB_CACHE=tmp_path / "cache") as site,
    ):
        sha = hub.commit({path.name: path.read_bytes() for path in site.model.iterdir()})
        snapshot = Snapshot(tmp_path / "cache", "models--acme--model", sha)
        site.start_api()
        worker = site.start_worker("quantize", real_steps=True)
        job_id = site.submit(model=REPO, verify=None)
        wait_for(
            lambda: "succeeded" in [step["status"] for step in site.job(job_id)["stages"][0]["steps"]], "the fetch"
        )
        worker.terminate()
        worker.wait()

        def due(**variables):
            result = site.cli("prune", "--dry-run", "--json", **variables)
            return [model["id"] for model in json.loads(result.stdout)["models"]]

        assert (due(), due(QUANTKILN_MAX_MODELS_BYTES="1kb")) == ([], [f"{REPO}@{sha}"])
        site.client.post(f"/v1/jobs/{job_id}/cancel")
        age(31, snapshot.record)
        site.start_worker("quantize")
        wait_for(lambda: not (snapshot.cache / snapshot.repository).exists(), "the worker to prune its cache")
