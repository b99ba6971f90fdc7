"""Real API processes, killed and side by side."""

import threading
from contextlib import suppress

import httpx
import pytest
from standardwebhooks import Webhook

from tests.support.deployment import Deployment
from tests.support.receiver import LOOPBACK
from tests.support.servers import wait_for
from tests.webhooks.calls import Endpoint, Trigger, all_jobs, push

pytestmark = pytest.mark.slow


def test_events_and_messages_outlive_the_process_that_recorded_them(tmp_path, database_url, receiver, hub):
    variables = {
        **hub.environment(tmp_path / "hf"),
        "QUANTKILN_DATABASE_URL": database_url,
        "QUANTKILN_WEBHOOK_ALLOWED_NETWORKS": LOOPBACK,
        "QUANTKILN_WEBHOOK_TIMEOUT_SECONDS": 2,
        "QUANTKILN_WEBHOOK_RETRY_SECONDS": ",".join(["0.1"] * 100),
        "QUANTKILN_BUILD_TRIGGERS": "false",  # So the first process dies between the record and the build.
    }
    with Deployment(tmp_path, **variables) as deployment:
        assert deployment.cli("migrate").returncode == 0
        first = deployment.start_api()
        endpoint, trigger = Endpoint(deployment, receiver.url), Trigger(deployment, "github")
        for number in range(8):
            assert trigger.send(push(), delivery=str(number)).json()["status"] == "pending"

        killed = threading.Event()
        receiver.replies.extend([lambda _: (first.kill(), first.wait(), killed.set())[-1], (503, {}, b"")])
        with suppress(httpx.TransportError):  # The receiver may kill the API before it has answered.
            deployment.submit()
        assert killed.wait(120)

        del deployment.environment["QUANTKILN_BUILD_TRIGGERS"]
        deployment.spawn("app.cli", "api", "--port=0")
        deployment.start_api()
        wait_for(lambda: len(endpoint.deliveries(status="succeeded")) == 9, "every message")

        job_ids = sorted(job["id"] for job in all_jobs(deployment))
        assert sorted(firing["job_id"] for firing in trigger.firings()) == job_ids[1:]
        told = [Webhook(endpoint.secret).verify(request.body, request.headers) for request in receiver.requests]
        assert sorted({message["data"]["id"] for message in told}) == job_ids
        assert endpoint.secret not in "".join(map(deployment.output_of, deployment.processes))
