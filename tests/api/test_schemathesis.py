"""Requests made from the OpenAPI document, valid and not, get only the answers that it describes.

The application runs in this process with no chores, so nothing is built and nothing is sent.
"""

import json
import os

import pytest

from tests.support.kiln import open_kiln
from tests.webhooks.calls import SECRET, Endpoint, Trigger, hub_event

pytestmark = pytest.mark.slow

EXAMPLES = int(os.environ.get("SCHEMATHESIS_EXAMPLES", "10"))
METHODS = ("get", "post", "patch", "delete")  # What changes the world comes after all that counts on it.


class World:
    """One of everything, so that a request can be about something that exists."""

    def __init__(self, kiln, commit):
        endpoint = Endpoint(kiln, "https://hooks.test/")
        job = kiln.finished_job()
        trigger = Trigger(kiln, "huggingface")
        firing = trigger.fire(hub_event(None, commit))
        rows = "\n".join(json.dumps({"text": f"Row {number} of some text."}) for number in range(9))
        self.bodies = {
            "create_plan": kiln.spec(),
            "create_job": kiln.spec(),
            "upload_dataset": rows.encode(),
            "fire_trigger": hub_event(None, commit),
            "create_trigger": {"kind": "generic", "spec": kiln.spec()},
            "create_webhook_endpoint": {"url": "https://other.test/"},
            "update_trigger": {"name": "Another"},
            "update_webhook_endpoint": {"name": "Another"},
        }
        self.ids = {
            "job_id": job["id"],
            "artifact_id": job["artifact"]["id"],
            "path": "config.json",
            "dataset_id": kiln.client.post("/v1/datasets?name=rows.jsonl", content=rows).json()["id"],
            "trigger_id": firing["trigger_id"],
            "firing_id": firing["id"],
            "endpoint_id": endpoint.id,
            "delivery_id": endpoint.deliveries()[0]["id"],
        }
        self.queued_job = firing["job_id"]

    def sound_case(self, operation):
        name = operation.definition.raw["operationId"]
        ids = self.ids_for(operation) | ({"job_id": self.queued_job} if name == "cancel_job" else {})
        body = {"body": self.bodies[name]} if name in self.bodies else {}
        return operation.Case(
            path_parameters=ids, query={"name": "rows.jsonl"} if name == "upload_dataset" else {}, **body
        )

    def ids_for(self, operation):
        return {parameter.name: self.ids[parameter.name] for parameter in operation.path_parameters}


@pytest.fixture
def kiln(tmp_path, postgres, monkeypatch):
    """On PostgreSQL, which refuses more values than SQLite does."""
    monkeypatch.setattr("app.services.housekeeping.chores", list)
    monkeypatch.setattr("app.outbound.post", lambda *_: pytest.fail("A webhook was sent."))
    with postgres.database() as url, open_kiln(tmp_path, database_url=url, writes_per_minute=0) as kiln:
        yield kiln


def fuzz(operation, ids, call):
    from hypothesis import HealthCheck, Phase, given, settings
    from hypothesis import strategies as st
    from schemathesis import GenerationMode

    @settings(
        max_examples=EXAMPLES,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(data=st.data(), exists=st.booleans())
    def run(cases, data, exists):
        case = data.draw(cases)
        if exists and ids:
            case.path_parameters = dict(ids)
        call(case)

    for mode in GenerationMode:
        run(operation.as_strategy(generation_mode=mode))


def test_the_server_keeps_to_its_document(kiln, hub, subtests):
    import schemathesis
    from schemathesis.checks import not_a_server_error
    from schemathesis.specs.openapi import checks

    world = World(kiln, hub.commit({path.name: path.read_bytes() for path in kiln.model.iterdir()}))
    schema = schemathesis.openapi.from_asgi("/openapi.json", kiln.app)
    schema.validate()
    conformance = [
        not_a_server_error,
        checks.status_code_conformance,
        checks.content_type_conformance,
        checks.response_headers_conformance,
        checks.response_schema_conformance,
    ]

    def call(case):
        credentials = {"Authorization": f"Bearer {kiln.keys['admin']}", "X-Webhook-Secret": SECRET}
        return case.call_and_validate(headers=credentials, checks=conformance)

    operations = [result.ok() for result in schema.get_all_operations()]
    assert {operation.method for operation in operations} == set(METHODS)
    for method in METHODS:
        group = [operation for operation in operations if operation.method == method]
        for operation in group:
            with subtests.test(f"{operation.label}, soundly"):
                if operation.definition.raw.get("security"):
                    assert world.sound_case(operation).call_and_validate(checks=conformance).status_code == 401
                assert 200 <= call(world.sound_case(operation)).status_code < 300
        for operation in group:
            if operation.path.startswith("/v1"):  # The probes take no input.
                with subtests.test(operation.label):
                    fuzz(operation, world.ids_for(operation), call)
