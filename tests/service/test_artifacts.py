"""Downloading and deleting artifacts and uploads, on each store."""

import hashlib
import io
import tarfile

import pytest

from app.services.garbage import collect_garbage
from tests.support.kiln import open_kiln
from tests.support.standin.step import weights_of

ROWS = "".join(f'{{"text": "Row {number} says something of its own."}}\n' for number in range(3000))


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def kiln(request, tmp_path, monkeypatch):
    """With `stored()`, the keys in its store."""
    if request.param == "folder":
        url = str(tmp_path / "store")
    else:
        s3 = request.getfixturevalue("s3")
        url = s3.new_url()
        for name, value in s3.environment.items():
            monkeypatch.setenv(name, value)
    with open_kiln(tmp_path, storage_url=url, max_upload_bytes="1MiB") as kiln:
        files = (tmp_path / "store").rglob
        kiln.stored = lambda: s3.keys(url) if request.param == "s3" else {p for p in files("*") if p.is_file()}
        yield kiln


def test_files_archive_and_manifest_agree(kiln):
    job = kiln.finished_job()
    url = f"/v1/artifacts/{job['artifact']['id']}"
    artifact = kiln.client.get(url).json()
    files = {file["path"]: kiln.client.get(f"{url}/files/{file['path']}").content for file in artifact["files"]}
    assert artifact == job["artifact"]
    assert files["model.safetensors"] == weights_of(job["id"])
    assert files["README.md"].decode() == kiln.client.get(f"/v1/jobs/{job['id']}/card").text
    digests = {path: hashlib.sha256(content).hexdigest() for path, content in files.items()}
    assert artifact["files"] == [{"path": p, "size": len(files[p]), "sha256": digests[p]} for p in files]
    assert kiln.client.get(f"{url}/manifest").text == "".join(f"{digests[path]}  {path}\n" for path in files)

    archive = kiln.client.get(f"{url}/archive")
    assert int(archive.headers["Content-Length"]) == len(archive.content)
    with tarfile.open(fileobj=io.BytesIO(archive.content)) as tar:
        assert {member.name: tar.extractfile(member).read() for member in tar} == files


def test_ranges(kiln):
    job = kiln.finished_job()
    url, weights = f"/v1/artifacts/{job['artifact']['id']}/files/model.safetensors", weights_of(job["id"])
    spans = {"0-0": (0, 1), "10-19": (10, 20), "2990-": (2990, 3000), "-5": (2995, 3000), "2-9999": (2, 3000)}
    for asked, (start, stop) in spans.items():
        reply = kiln.client.get(url, headers={"Range": f"bytes={asked}"})
        assert (reply.status_code, reply.content) == (206, weights[start:stop])
        assert reply.headers["Content-Range"] == f"bytes {start}-{stop - 1}/3000"
    for headers in ({"Range": "bytes=0-1,5-6"}, {"Range": "bytes=9-1"}, {"Range": "bytes=1-2", "If-Range": '"old"'}):
        reply = kiln.client.get(url, headers=headers)
        assert (reply.status_code, reply.content) == (200, weights)
    for asked in ("3000-", "-0"):
        reply = kiln.client.get(url, headers={"Range": f"bytes={asked}"})
        assert (reply.status_code, reply.headers["Content-Range"]) == (416, "bytes */3000")


def test_only_files_in_the_manifest_are_served(kiln):
    url = f"/v1/artifacts/{kiln.finished_job()['artifact']['id']}/files"
    for path in ("%2E%2E/evidence/weights.sha256", "/config.json", "additional_chat_templates", ""):
        assert kiln.client.get(f"{url}/{path}").json()["code"] == "file_not_found"


def test_a_shared_checkpoint_lasts_as_long_as_any_of_its_artifacts(kiln):
    first, second = (kiln.finished_job(reuse=True, metadata={"which": which}) for which in ("one", "two"))
    urls = [f"/v1/artifacts/{job['artifact']['id']}" for job in (first, second)]
    assert second["artifact"]["built_by"] == first["id"]
    assert len(kiln.stored()) == 4

    assert kiln.client.delete(urls[0]).status_code == 204
    collect_garbage(kiln.service)
    assert (kiln.client.get(urls[0]).status_code, kiln.job(first["id"])["artifact"]) == (404, None)
    assert kiln.client.get(f"{urls[1]}/files/model.safetensors").content == weights_of(first["id"])

    kiln.client.delete(urls[1])
    collect_garbage(kiln.service)
    assert kiln.stored() == set()
    assert kiln.job(kiln.submit(reuse=True))["stages"][0]["status"] == "queued"


def test_an_artifact_being_verified_cannot_be_deleted(kiln):
    job_id = kiln.submit()
    kiln.work("quantize")
    assert kiln.client.delete(f"/v1/artifacts/{kiln.job(job_id)['artifact']['id']}").json()["code"] == "artifact_in_use"


def test_a_file_that_left_the_store_is_reported(kiln):
    job = kiln.finished_job()
    kiln.service.store.delete("checkpoints")
    reply = kiln.client.get(f"/v1/artifacts/{job['artifact']['id']}/files/config.json")
    assert (reply.status_code, reply.json()["code"]) == (410, "stored_file_missing")


def test_an_upload_is_planned_with_and_can_be_deleted(kiln):
    reply = kiln.client.post("/v1/datasets?name=rows.jsonl", content=ROWS)
    dataset = reply.json()
    assert (reply.status_code, dataset["rows"], dataset["size"]) == (201, 3000, len(ROWS))
    assert kiln.client.get("/v1/datasets").json()["data"] == [dataset]

    def problems(**calibration):
        spec = kiln.spec(calibration={"dataset": dataset["id"], "samples": 16, "max_length": 128, **calibration})
        plan = kiln.client.post("/v1/plans", json=spec).json()
        return [problem["message"] for problem in plan["problems"] + plan["warnings"]]

    assert problems() == problems(column="text") == []
    assert "absent" in problems(column="absent")[0]
    assert problems(samples=4096)
    assert kiln.client.delete(f"/v1/datasets/{dataset['id']}").status_code == 204
    collect_garbage(kiln.service)
    assert (kiln.stored(), problems()) == (set(), [f"There is no dataset {dataset['id']}."])


def test_a_job_reads_the_column_that_its_upload_named(kiln):
    rows = ROWS.replace('{"text":', '{"text": "Unwanted.", "code":')
    dataset = kiln.client.post("/v1/datasets?name=rows.jsonl&column=code", content=rows).json()
    spec = kiln.spec(calibration={"dataset": dataset["id"], "samples": 16, "max_length": 128})
    job, replayed = (kiln.client.post("/v1/jobs", json=spec, headers={"Idempotency-Key": "a"}).json() for _ in range(2))
    assert kiln.claim(kiln.add_worker("quantize")).spec.calibration.column == "code"
    assert replayed["id"] == job["id"]


@pytest.mark.parametrize(("body", "status"), [("", 422), (ROWS + '{"text": ', 422), (ROWS * 10, 413)], ids="abc")
def test_a_refused_upload_leaves_nothing(kiln, body, status):
    assert kiln.client.post("/v1/datasets?name=rows.jsonl", content=iter([body.encode()])).status_code == status
    assert (kiln.stored(), list(kiln.settings.home.glob("upload-*"))) == (set(), [])
