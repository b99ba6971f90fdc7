"""Setting up triggers, and who may fire them."""

import json
import logging
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import Webhook

from app.api.triggers import MAX_GITHUB_BYTES
from app.db.webhooks import Firing
from tests.webhooks.calls import SECRET, Trigger, all_jobs, hub_event, hub_signature, push


def standard_headers(secret, body, message_id="msg_1", age=timedelta(0)):
    at = datetime.now(UTC) - age
    signature = Webhook(secret).sign(message_id, at, body.decode())
    return {"webhook-id": message_id, "webhook-timestamp": str(int(at.timestamp())), "webhook-signature": signature}


def test_a_trigger_is_created_read_changed_and_deleted(any_kiln):
    client, trigger = any_kiln.client, Trigger(any_kiln, "github", ref="dev", name="nightly")
    job_id = trigger.fire(push("refs/heads/dev"))["job_id"]
    shown = client.get(trigger.path).json()
    assert (shown["kind"], shown["ref"], shown["fire_path"]) == ("github", "dev", f"{trigger.path}/fire")
    assert client.get("/v1/triggers").json() == {"data": [shown], "has_more": False}

    assert client.patch(trigger.path, json={"name": "weekly"}).json() == shown | {"name": "weekly"}
    changed = client.patch(trigger.path, json={"ref": None, "spec": any_kiln.spec(priority=7)}).json()
    assert (changed["ref"], changed["spec"]["priority"], changed["name"]) == (None, 7, "weekly")
    assert client.patch(trigger.path, json={"ref": "refs/pull/*", "name": "lost"}).status_code == 422
    assert client.patch(trigger.path, json={"secret": None}).status_code == 422
    assert client.get(trigger.path).json() == changed

    assert client.delete(trigger.path).status_code == 204
    assert trigger.send(push()).json()["code"] == "trigger_not_found"
    assert any_kiln.job(job_id)["status"] == "queued"


def test_a_secret_is_shown_once_at_most_and_never_logged(kiln, caplog):
    caplog.set_level(logging.DEBUG)
    made = kiln.client.post("/v1/triggers", json={"kind": "generic", "spec": kiln.spec()}).json()
    given = kiln.client.post("/v1/triggers", json={"kind": "generic", "spec": kiln.spec(), "secret": SECRET})
    path = f"/v1/triggers/{made['id']}"
    replies = [
        given,
        kiln.client.post(made["fire_path"], content=b"{}", headers=standard_headers(made["secret"], b"{}")),
        kiln.client.get("/v1/triggers"),
        kiln.client.get(path),
        kiln.client.get(f"{path}/firings"),
        kiln.client.patch(path, json={"secret": SECRET}),
        kiln.client.patch(path, json={"secret": f"{SECRET}\n"}),
    ]
    assert [reply.status_code for reply in replies] == [201, 202, 200, 200, 200, 200, 422]
    seen = caplog.text + "".join(reply.text for reply in replies)
    assert made["secret"] not in seen
    assert SECRET not in seen


def test_a_new_secret_replaces_the_old(kiln):
    trigger = Trigger(kiln, "generic")
    kiln.client.patch(trigger.path, json={"secret": "another"})
    assert trigger.send(b"{}").status_code == 401
    assert trigger.send(b"{}", headers=hub_signature(b"{}", "another")).status_code == 202


def test_a_trigger_that_could_never_build_is_refused(kiln, tmp_path):
    cases = [
        ({"kind": "gitlab"}, "kind", "invalid_value"),
        ({"kind": "huggingface"}, "spec.model", "invalid_value"),
        ({"kind": "huggingface", "spec": {"model": "a/b", "revision": "a" * 40}}, "spec.revision", "invalid_value"),
        ({"ref": "refs/pr/1"}, "ref", "invalid_value"),
        ({"secret": ""}, "secret", "invalid_value"),
        ({"branch": "main"}, "branch", "unknown_field"),
        ({"revision_from_ref": True}, "revision_from_ref", "invalid_value"),
        ({"spec": kiln.spec(methd="gptq")}, "spec.methd", "unknown_field"),
        ({"spec": kiln.spec(model=str(tmp_path / "elsewhere"))}, "spec.model", "path_not_allowed"),
    ]
    for fields, field, code in cases:
        reply = kiln.client.post("/v1/triggers", json={"kind": "github", "spec": kiln.spec(), **fields})
        assert reply.status_code == 422, fields
        assert [(p["field"], p["code"]) for p in reply.json()["problems"]] == [(field, code)]
    assert kiln.client.get("/v1/triggers").json()["data"] == []


def test_a_key_is_asked_for_before_the_body_is_read(kiln):
    for path in ("/v1/triggers", "/v1/webhook-endpoints"):
        statuses = [kiln.client_as(role).post(path, content=b"{").status_code for role in (None, "write", "admin")]
        assert statuses == [401, 403, 422]


@pytest.mark.parametrize("kind", ["huggingface", "github", "generic"])
def test_a_bad_signature_gets_401_and_leaves_no_trace(kiln, kind):
    trigger = Trigger(kiln, kind)
    body = json.dumps(hub_event(None, "a" * 40) if kind == "huggingface" else push()).encode()
    wrong = [
        {},
        {"X-Webhook-Secret": SECRET[:-1]},
        {"X-Webhook-Secret": "é".encode()},
        {"X-Hub-Signature-256": "é".encode()},
        hub_signature(body, "other"),
        hub_signature(body + b" "),
        standard_headers(b"other", body),
        standard_headers(SECRET.encode(), body, age=timedelta(hours=1)),
        standard_headers(SECRET.encode(), body) | {"webhook-id": "msg_2"},
        standard_headers(SECRET.encode(), body) | {"webhook-signature": "junk", "webhook-timestamp": "1e99"},
        # Right for another kind.
        hub_signature(body) if kind == "huggingface" else {"X-Webhook-Secret": SECRET},
    ]
    for headers in wrong:
        reply = trigger.send(body, headers=headers)
        assert (reply.status_code, reply.json()["code"]) == (401, "invalid_signature"), headers
    assert kiln.client.post(f"{trigger.path}/fire", content=body).status_code == 401  # A key is no signature.
    assert trigger.firings() == []
    assert trigger.send(body).status_code == 202


def test_a_generic_call_is_told_from_its_redelivery(kiln):
    trigger = Trigger(kiln, "generic")
    calls = [standard_headers(SECRET.encode(), b"", name) for name in ("msg_1", "msg_2")]
    calls += [hub_signature(b"") | {"Idempotency-Key": "run-3"}, hub_signature(b"")]
    first, again = ([trigger.fire(b"", headers=headers)["job_id"] for headers in calls] for _ in range(2))
    assert first == again == [job["id"] for job in reversed(all_jobs(kiln))]


def test_a_body_with_no_id_builds_again_after_an_hour(kiln):
    trigger = Trigger(kiln, "generic")
    first = trigger.fire(b"{}")
    with kiln.service.db.write() as session:
        session.get_one(Firing, first["id"]).created_at -= timedelta(minutes=61)
    second, redelivered = trigger.fire(b"{}"), trigger.fire(b"{}")
    assert redelivered["job_id"] == second["job_id"] not in (None, first["job_id"])
    assert trigger.firing(first["id"])["job_id"] == first["job_id"]


def test_github_may_send_25_megabytes_and_others_one(kiln):
    large = push(padding="x" * (MAX_GITHUB_BYTES - 1000))
    github = Trigger(kiln, "github")
    assert github.fire(large)["status"] == "submitted"
    assert github.send(bytes(MAX_GITHUB_BYTES + 1)).status_code == 413
    assert Trigger(kiln, "generic").send(bytes(2**20 + 1)).status_code == 413


def test_a_payload_that_cannot_be_read_is_refused_and_recorded(kiln):
    bodies = [b"{", b"[]", b"\xff", b"[" * 100_000, b'{"ref": 1, "revision": 1}', b'{"revision": "../../other"}']
    for kind in ("huggingface", "github", "generic"):
        trigger = Trigger(kiln, kind)
        replies = [trigger.send(body) for body in bodies]
        assert {(reply.status_code, reply.json()["code"]) for reply in replies} == {(422, "invalid_payload")}
        assert [firing["reason"] for firing in trigger.firings(status="failed")] == ["invalid_payload"] * len(bodies)
