"""Bad input gets a problem document that names the cause and the fix, before anything is queued."""

import json
import re

import pytest

from app.services.keys import revoke_key
from tests.support.kiln import open_kiln
from tests.support.standin.model import blank_llama


def refused(kiln, spec):
    reply = kiln.client.post("/v1/jobs", json=spec)
    body = reply.json()
    assert (reply.status_code, reply.headers["Content-Type"]) == (422, "application/problem+json")
    assert (body["status"], body["code"]) == (422, "invalid_spec")
    assert all(problem["message"] and problem["hint"] for problem in body["problems"])
    assert kiln.client.get("/v1/jobs").json()["data"] == []
    return {problem["code"]: problem for problem in body["problems"]}


def test_an_unknown_field_names_the_nearest(kiln):
    problem = refused(kiln, kiln.spec(method={"groupsize": 64}))["unknown_field"]
    assert (problem["field"], problem["hint"]) == ("method.groupsize", "Did you mean `method.group_size`?")


def test_models_that_cannot_be_built(kiln):
    pickled = blank_llama(kiln.root / "pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    models = {
        "model_not_found": kiln.root / "absent",
        "pickled_weights": pickled,
        "already_quantized": blank_llama(kiln.root / "packed", quantization_config={"quant_method": "gptq"}),
        "path_not_allowed": blank_llama(kiln.root.parent / "outside"),
    }
    for code, model in models.items():
        assert list(refused(kiln, kiln.spec(model=str(model)))) == [code]


def test_every_problem_comes_at_once_and_the_plan_has_the_same(kiln):
    spec = kiln.spec(
        model=str(blank_llama(kiln.root / "narrow", hidden=192)),
        method={"group_size": 128},
        save_format="full_wrapper",
        trust_remote_code=True,
        calibration={"dataset": "ds_0"},
    )
    problems = refused(kiln, spec)
    fields = {problem["field"] for problem in problems.values()}
    assert fields >= {"method.group_size", "save_format", "trust_remote_code", "calibration.dataset"}
    plan = kiln.client_as("read").post("/v1/plans", json=spec)
    assert (plan.status_code, plan.json()["problems"]) == (200, list(problems.values()))


def test_a_data_file_must_be_under_the_roots_and_hold_enough(kiln):
    outside, link, small = kiln.root.parent / "text.txt", kiln.root / "link.txt", kiln.root / "small.txt"
    for path in (outside, small):
        path.write_text("Only a few words.\n")
    link.symlink_to(outside)
    for path in (outside, link):
        assert list(refused(kiln, kiln.spec(calibration={"dataset": str(path)}))) == ["path_not_allowed"]
    [problem] = refused(kiln, kiln.spec(calibration={"dataset": str(small)})).values()
    assert problem["field"].startswith("calibration")


def test_remote_code_needs_the_allow_list(tmp_path):
    with open_kiln(tmp_path, trusted_models=[f"{tmp_path}/models/trusted/*"]) as kiln:
        trusted = blank_llama(kiln.root / "trusted" / "llama")
        for model in (kiln.model, kiln.root / "trusted" / ".." / "llama"):
            assert "remote_code_not_allowed" in refused(kiln, kiln.spec(model=str(model), trust_remote_code=True))
        assert kiln.submit(model=str(trusted), trust_remote_code=True)


def test_a_job_that_no_registered_worker_can_hold_is_refused(kiln):
    kiln.add_worker("quantize", ram_bytes=2**20)
    assert "RAM" in refused(kiln, kiln.spec())["no_worker_fits"]["message"]


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "code"),
    [
        ("POST", "/v1/jobs", b"", 422, "invalid_spec"),
        ("POST", "/v1/plans", b'{"model": ', 422, "invalid_spec"),
        ("POST", "/v1/jobs", json.dumps({"model": "a/" + "b" * 300_000}), 413, "body_too_large"),
        ("POST", "/v1/jobs", iter([bytes(200_000)] * 2), 413, "body_too_large"),
        ("GET", "/v1/jobs?limit=0", None, 422, "invalid_request"),
        ("GET", "/v1/jobs?status=done", None, 422, "invalid_request"),
        ("GET", "/v1/jobs/job_%00", None, 404, "job_not_found"),
        ("GET", "/v1/jobs/job_0/logs", None, 404, "job_not_found"),
        ("GET", "/v1/artifacts/art_0/archive", None, 404, "artifact_not_found"),
        ("GET", "/v1/nothing", None, 404, "not_found"),
        ("PUT", "/v1/plans", None, 405, "method_not_allowed"),
    ],
    ids=lambda value: str(value)[:30] if isinstance(value, str | int) else "",
)
def test_every_error_is_a_problem_document(kiln, method, path, body, status, code):
    reply = kiln.client.request(method, path, content=body)
    assert (reply.status_code, reply.json()["code"]) == (status, code)
    assert reply.headers["Content-Type"] == "application/problem+json"
    assert reply.json().keys() >= {"type", "title", "status", "detail", "hint"}


def test_a_key_needs_the_role_and_stops_working_when_revoked(kiln):
    def answer(client):
        reply = client.post("/v1/jobs", content=b"not even read")
        return reply.status_code, reply.json()["code"]

    assert answer(kiln.client_as(None)) == (401, "unauthorized")
    assert answer(kiln.client_as("read")) == (403, "forbidden")
    assert answer(kiln.client_as("write")) == (422, "invalid_spec")
    with kiln.service.db.write() as session:
        revoke_key(session, kiln.keys["write"])
    assert answer(kiln.client_as("write")) == (401, "unauthorized")
    stored = b"".join(path.read_bytes() for path in kiln.settings.home.glob("quantkiln.db*"))
    assert not any(key.encode() in stored for key in kiln.keys.values())


def test_the_description_has_no_dangling_reference(kiln):
    document = kiln.client_as(None).get("/openapi.json").json()
    referenced = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document)))
    assert {"Spec", "Job", "ProblemDocument"} <= referenced <= document["components"]["schemas"].keys()
