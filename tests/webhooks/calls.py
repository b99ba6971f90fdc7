"""Triggers as their senders call them, and endpoints as their owners look at them."""

import hmac
import json
import uuid
from dataclasses import replace
from datetime import timedelta

from sqlalchemy import update

from app.db.base import utcnow
from app.services.webhooks.builds import build_firings
from app.services.webhooks.sender import endpoints_with_work, send_next
from tests.support.hub_history import REPO

SECRET = "correct horse battery"


def hub_signature(body, secret=SECRET):
    return {"X-Hub-Signature-256": "sha256=" + hmac.new(secret.encode(), body, "sha256").hexdigest()}


def push(ref="refs/heads/main", files=("train.py",), **fields):
    commits = [{"added": [], "removed": [], "modified": [name]} for name in files]
    repository = {"full_name": "acme/training", "default_branch": "main"}
    return {"ref": ref, "after": "a" * 40, "commits": commits, "repository": repository, **fields}


def hub_event(old, new, ref="refs/heads/main", scope="repo.content", action="update", **repo):
    return {
        "event": {"action": action, "scope": scope},
        "repo": {"type": "model", "name": REPO, "headSha": "f" * 40, **repo},
        "webhook": {"id": "1", "version": 3},
        "updatedRefs": [{"ref": ref, "oldSha": old, "newSha": new}],
    }


class Trigger:
    def __init__(self, kiln, kind, model=None, **fields):
        self.kiln, self.kind = kiln, kind
        spec = kiln.spec(model=model or (REPO if kind == "huggingface" else str(kiln.model)))
        reply = kiln.client.post("/v1/triggers", json={"kind": kind, "secret": SECRET, "spec": spec, **fields})
        assert reply.status_code == 201, reply.text
        self.path = reply.headers["Location"]

    def send(self, payload, event="push", delivery=None, headers=None):
        body = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        if headers is None:
            headers = {"X-Webhook-Secret": SECRET} if self.kind == "huggingface" else hub_signature(body)
        if self.kind == "github":
            headers = {"X-GitHub-Event": event, "X-GitHub-Delivery": delivery or str(uuid.uuid4()), **headers}
        # A sender has no key.
        request = self.kiln.client.build_request("POST", f"{self.path}/fire", content=body, headers=headers)
        del request.headers["Authorization"]
        return self.kiln.client.send(request)

    def fire(self, payload, **options):
        """The firing, once the chore has had its turn."""
        reply = self.send(payload, **options)
        assert reply.status_code == 202, reply.text
        build_firings(self.kiln.service)
        return self.firing(reply.json()["id"])

    def firing(self, firing_id):
        return self.kiln.client.get(f"{self.path}/firings/{firing_id}").json()

    def firings(self, **query):
        return self.kiln.client.get(f"{self.path}/firings", params={"limit": 100, **query}).json()["data"]


class Endpoint:
    def __init__(self, kiln, url, **fields):
        self.client = kiln.client
        reply = self.client.post("/v1/webhook-endpoints", json={"url": url, **fields})
        assert reply.status_code == 201, reply.text
        self.path, self.id, self.secret = reply.headers["Location"], reply.json()["id"], reply.json()["secret"]

    def deliveries(self, **query):
        return self.client.get(f"{self.path}/deliveries", params={"limit": 100, **query}).json()["data"]

    def redeliver(self, delivery):
        return self.client.post(f"{self.path}/deliveries/{delivery['id']}/redeliver")


def all_jobs(kiln):
    return kiln.client.get("/v1/jobs", params={"limit": 100}).json()["data"]


def send_due(service):
    for endpoint_id in endpoints_with_work(service):
        while send_next(service, endpoint_id):
            pass


def let_time_pass(kiln, table):
    with kiln.service.db.write() as session:
        waiting = update(table).where(table.next_attempt_at.is_not(None))
        session.execute(waiting.values(next_attempt_at=utcnow() - timedelta(hours=1)))


def with_settings(kiln, **settings):
    return replace(kiln.service, settings=kiln.settings.model_copy(update=settings))
