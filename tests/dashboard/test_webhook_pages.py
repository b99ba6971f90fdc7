"""Triggers, endpoints and their logs. Nothing here sends a webhook."""

import hmac
import re

import pytest

from app.cli.web import listen, url_of
from tests.support.dashboard import signed_in
from tests.support.kiln import open_kiln


@pytest.fixture
def kiln(tmp_path):
    with open_kiln(tmp_path, webhook_allowed_networks=["127.0.0.1/32"]) as kiln:
        yield kiln


def send(client, path, **fields):
    return client.post(f"/dashboard{path}", data={"csrf": client.csrf, **fields})


def test_a_trigger_from_its_form_to_its_firing(kiln):
    client = signed_in(kiln)
    made = send(client, "/triggers", kind="generic", name="Nightly", ref="", spec=f"model: {kiln.model}").text
    secret, address = re.findall(r"<pre.*?><code>(.*?)</code>", made)
    signature = "sha256=" + hmac.new(secret.encode(), b"{}", "sha256").hexdigest()
    firing = kiln.client_as(None).post(address, content=b"{}", headers={"X-Hub-Signature-256": signature}).json()
    path = f"/triggers/{firing['trigger_id']}"
    assert firing["id"] in client.get(f"/dashboard{path}").text
    assert all(secret not in client.get(f"/dashboard{page}").text for page in (path, "/triggers"))

    send(client, f"{path}/switch?enabled=false")
    assert kiln.client.get(f"/v1{path}").json()["enabled"] is False
    assert "No triggers yet" in send(client, f"{path}/delete").text


def test_a_refused_trigger_keeps_its_form(kiln):
    reply = send(signed_in(kiln), "/triggers", kind="github", spec="modell: a/b")
    assert reply.status_code == 422
    assert "Did you mean <code>model</code>" in reply.text
    assert ">modell: a/b</textarea>" in reply.text


def test_an_endpoint_from_its_form_to_a_redelivery(kiln, receiver):
    client = signed_in(kiln)
    assert send(client, "/endpoints", url=receiver).status_code == 422  # No event was ticked.
    assert "whsec_" in send(client, "/endpoints", url=receiver, events=["job.queued", "job.failed"]).text
    job_id = kiln.submit()
    log = client.get("/dashboard/deliveries").text
    assert job_id in log
    assert "whsec_" not in log
    assert job_id not in client.get("/dashboard/deliveries?status=failed").text

    endpoint, again = re.search(r"(/endpoints/\w+)(/deliveries/\w+/redeliver)", log).groups()
    assert send(client, endpoint + again).status_code == 200
    send(client, f"{endpoint}/switch?enabled=false")
    assert "Enable it first" in send(client, endpoint + again).text
    assert "No endpoints yet" in send(client, f"{endpoint}/delete").text


@pytest.fixture
def receiver():
    with listen("127.0.0.1", 0) as listener:
        yield url_of(listener)
