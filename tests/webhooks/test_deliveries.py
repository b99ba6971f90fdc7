"""Webhooks out: what is sent, and what happens when it is not taken."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from standardwebhooks import Webhook

from app import outbound
from app.core.webhooks import new_secret
from app.db.webhooks import Delivery
from app.services import jobs
from app.services.webhooks.sender import Sender
from tests.support.receiver import running_receiver
from tests.support.servers import wait_for
from tests.webhooks.calls import Endpoint, let_time_pass, send_due

pytestmark = pytest.mark.slow

BROKEN = (500, {}, b"Out of order")


def wait_of(delivery):
    last = datetime.fromisoformat(delivery["attempts"][-1]["at"])
    return (datetime.fromisoformat(delivery["next_attempt_at"]) - last).total_seconds()


def test_each_change_of_status_is_sent_signed(any_kiln, receiver):
    endpoint = Endpoint(any_kiln, f"{receiver.url}/hook?team=a")
    job = any_kiln.finished_job(metadata={"ticket": "größe\0"})
    send_due(any_kiln.service)

    messages = [Webhook(endpoint.secret).verify(request.body, request.headers) for request in receiver.requests]
    assert [m["type"] for m in messages] == ["job.queued", "job.running", "job.succeeded"]
    assert [m["data"]["status"] for m in messages] == ["queued", "running", "succeeded"]
    assert messages[-1]["data"] == {
        **{name: job[name] for name in ("id", "status", "verdict", "serve_command", "error", "retry_of")},
        "model": job["spec"]["model"],
        "commit": None,
        "metadata": {"ticket": "größe\0"},
        "artifact_id": job["artifact"]["id"],
    }
    assert {request.path for request in receiver.requests} == {"/hook?team=a"}
    log = endpoint.deliveries(status="succeeded")[::-1]
    assert [delivery["payload"] for delivery in log] == messages
    assert [delivery["id"] for delivery in log] == [request.headers["webhook-id"] for request in receiver.requests]


def test_an_endpoint_gets_only_its_events(kiln, receiver):
    failures = Endpoint(kiln, receiver.url, events=["job.failed", "job.cancelled"])
    disabled = Endpoint(kiln, receiver.url, enabled=False)
    kiln.submit()
    kiln.work("quantize", error="out_of_memory")
    kiln.client.post(f"/v1/jobs/{kiln.submit()}/cancel")
    send_due(kiln.service)
    assert receiver.types() == ["job.failed", "job.cancelled"]
    assert failures.deliveries()[-1]["payload"]["data"]["error"]["code"] == "out_of_memory"
    assert disabled.deliveries() == []


def test_a_change_that_is_rolled_back_sends_nothing(any_kiln, receiver):
    endpoint = Endpoint(any_kiln, receiver.url, events=["job.cancelled"])
    job_id = any_kiln.submit()
    with any_kiln.service.db.write() as session:
        jobs.cancel_job(session, job_id)
        assert session.query(Delivery).count() == 1
        session.rollback()
    assert (any_kiln.job(job_id)["status"], endpoint.deliveries()) == ("queued", [])


def test_it_backs_off_for_about_three_days_then_fails_and_can_be_redelivered(any_kiln, receiver):
    endpoint, schedule = Endpoint(any_kiln, receiver.url), any_kiln.settings.webhook_retry_seconds
    assert 2.5 < sum(schedule) / 86_400 < 3.5
    receiver.replies.extend([BROKEN] * (len(schedule) + 2))
    any_kiln.submit()
    for count, seconds in enumerate(schedule, 1):
        let_time_pass(any_kiln, Delivery)
        send_due(any_kiln.service)
        [delivery] = endpoint.deliveries(status="pending")
        assert len(receiver.requests) == count
        assert seconds <= wait_of(delivery) < seconds * 1.1 + 60
    let_time_pass(any_kiln, Delivery)
    send_due(any_kiln.service)
    [delivery] = endpoint.deliveries(status="failed")
    assert {(a["status_code"], a["response"]) for a in delivery["attempts"]} == {(500, "Out of order")}

    assert endpoint.redeliver(delivery).status_code == 202
    for status in ("pending", "succeeded"):
        send_due(any_kiln.service)
        assert endpoint.deliveries()[0]["status"] == status
        let_time_pass(any_kiln, Delivery)
    assert len({(request.headers["webhook-id"], request.body) for request in receiver.requests}) == 1


def test_retry_after_is_honoured_up_to_a_day(kiln, receiver):
    endpoint = Endpoint(kiln, receiver.url)
    in_an_hour = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    for asked, seconds in [("600", 600), (in_an_hour, 3600), ("9" * 400, 86_400), ("soon", 5), ("-1", 5)]:
        receiver.replies.append((429, {"Retry-After": asked}, b""))
        kiln.submit()
        send_due(kiln.service)
        assert wait_of(endpoint.deliveries()[0]) == pytest.approx(seconds, abs=120), asked


def test_410_disables_the_endpoint_until_it_is_enabled(any_kiln, receiver):
    endpoint = Endpoint(any_kiln, receiver.url)
    receiver.replies.append((410, {}, b""))
    first, second = any_kiln.submit(), any_kiln.submit()
    send_due(any_kiln.service)
    shown = any_kiln.client.get(endpoint.path).json()
    assert (shown["enabled"], shown["disabled_reason"]) == (False, "It answered 410 Gone.")
    held, refused = endpoint.deliveries()
    assert (held["status"], refused["status"]) == ("pending", "failed")
    assert endpoint.redeliver(refused).json()["code"] == "endpoint_disabled"

    assert any_kiln.client.patch(endpoint.path, json={"enabled": True}).json()["disabled_reason"] is None
    send_due(any_kiln.service)
    assert [request.message["data"]["id"] for request in receiver.requests] == [first, second]


def test_senders_at_once_send_each_message_once(any_kiln, receiver):
    Endpoint(any_kiln, receiver.url)
    job_ids = [any_kiln.submit() for _ in range(12)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send_due, [any_kiln.service] * 4))
    assert sorted(request.message["data"]["id"] for request in receiver.requests) == job_ids


def test_a_sender_that_dies_leaves_the_message_to_the_next(any_kiln, receiver, monkeypatch):
    def die(*_):
        raise SystemExit

    endpoint = Endpoint(any_kiln, receiver.url)
    any_kiln.submit()
    with monkeypatch.context() as patch:
        patch.setattr(outbound, "post", die)
        with pytest.raises(SystemExit):
            send_due(any_kiln.service)
    let_time_pass(any_kiln, Delivery)
    send_due(any_kiln.service)
    assert (receiver.types(), endpoint.deliveries()[0]["status"]) == (["job.queued"], "succeeded")


def test_a_redelivery_or_a_deletion_during_an_attempt_stands(any_kiln, receiver):
    endpoint = Endpoint(any_kiln, receiver.url)
    any_kiln.submit()
    [delivery] = endpoint.deliveries()
    receiver.replies.append(lambda _: endpoint.redeliver(delivery) and (200, {}, b""))
    receiver.replies.append(lambda _: any_kiln.client.delete(endpoint.path) and (410, {}, b""))
    send_due(any_kiln.service)
    assert len(receiver.requests) == 2
    assert any_kiln.client.get(f"{endpoint.path}/deliveries").json()["code"] == "webhook_endpoint_not_found"


def test_deleting_an_endpoint_never_fails_a_jobs_transaction(postgres, tmp_path, receiver):
    from sqlalchemy import text

    from app.services.webhooks.endpoints import delete_endpoint
    from tests.support.kiln import open_kiln
    from tests.support.receiver import LOOPBACK

    def someone_waits():
        with kiln.service.db.read() as session:
            return session.scalar(text("SELECT count(*) FROM pg_locks WHERE NOT granted"))

    with (
        postgres.database() as url,
        open_kiln(tmp_path, database_url=url, webhook_allowed_networks=LOOPBACK) as kiln,
        ThreadPoolExecutor(1) as pool,
    ):
        endpoint = Endpoint(kiln, receiver.url)
        with kiln.service.db.write() as session:
            delete_endpoint(session, endpoint.id)
            session.flush()
            submitted = pool.submit(kiln.submit)
            wait_for(someone_waits, "the submission to meet the deletion")
        assert kiln.job(submitted.result())["status"] == "queued"


def test_a_receiver_that_hangs_holds_up_no_other(kiln, receiver):
    release = threading.Event()
    with running_receiver() as stuck:
        stuck.replies.append(lambda _: release.wait(120) and (204, {}, b""))
        slow, quick = Endpoint(kiln, stuck.url), Endpoint(kiln, receiver.url)
        kiln.submit()
        Sender()(kiln.service)
        wait_for(lambda: stuck.requests and quick.deliveries(status="succeeded"), "the quick delivery")
        assert slow.deliveries()[0]["attempts"] == []
        release.set()
        wait_for(lambda: slow.deliveries(status="succeeded"), "the slow delivery")


def test_secrets_are_shown_once_and_can_be_replaced(kiln, receiver, caplog):
    endpoint, second = Endpoint(kiln, f"{receiver.url}/token-in-path"), new_secret()
    caplog.set_level(logging.DEBUG)
    kiln.submit()
    assert kiln.client.patch(endpoint.path, json={"secret": "whsec_short"}).status_code == 422
    replies = [kiln.client.patch(endpoint.path, json={"secret": second})]
    send_due(kiln.service)
    Webhook(second).verify(receiver.requests[0].body, receiver.requests[0].headers)
    replies += [
        kiln.client.get(path) for path in ("/v1/webhook-endpoints", endpoint.path, f"{endpoint.path}/deliveries")
    ]
    assert "whsec_" not in caplog.text + "".join(reply.text for reply in replies)
    assert "token-in-path" not in caplog.text
    assert Endpoint(kiln, receiver.url, secret=second).secret is None
