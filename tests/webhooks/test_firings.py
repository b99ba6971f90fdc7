"""From a recorded event to one job, through failures and races."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.db.webhooks import Firing
from app.services.webhooks import builds
from app.services.webhooks.builds import build_firings
from tests.webhooks.calls import Endpoint, Trigger, all_jobs, let_time_pass, push, with_settings

pytestmark = pytest.mark.slow


def while_planning(monkeypatch, interruption):
    """Have it happen once, between a firing's claim and its job."""
    accept_spec = builds.accept_spec

    def interrupted(service, spec):
        monkeypatch.setattr(builds, "accept_spec", accept_spec)
        interruption()
        return accept_spec(service, spec)

    monkeypatch.setattr(builds, "accept_spec", interrupted)


def test_the_answer_comes_before_the_build_which_has_the_spec_of_that_moment(kiln):
    trigger = Trigger(kiln, "github")
    assert trigger.send(push()).json()["status"] == "pending"
    kiln.client.patch(trigger.path, json={"spec": kiln.spec(priority=9)})
    build_firings(with_settings(kiln, build_triggers=False))
    assert all_jobs(kiln) == []
    build_firings(kiln.service)
    assert [job["spec"]["priority"] for job in all_jobs(kiln)] == [0]


def test_redeliveries_and_builders_at_once_make_one_job_an_event(any_kiln):
    triggers = [Trigger(any_kiln, "github") for _ in range(2)]
    start = threading.Barrier(6)

    def deliver_and_build(_):
        start.wait()
        for number in range(3):
            for trigger in triggers:
                assert trigger.send(push(), delivery=f"delivery-{number}").status_code == 202
            build_firings(any_kiln.service)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(deliver_and_build, range(6)))
    build_firings(any_kiln.service)
    firings = [firing for trigger in triggers for firing in trigger.firings()]
    assert [firing["times_received"] for firing in firings] == [6] * 6
    assert sorted(firing["job_id"] for firing in firings) == sorted(job["id"] for job in all_jobs(any_kiln))


def test_a_builder_that_dies_leaves_the_event_to_the_next(any_kiln, monkeypatch):
    def die():
        raise SystemExit

    trigger = Trigger(any_kiln, "github")
    while_planning(monkeypatch, die)
    with pytest.raises(SystemExit):
        trigger.fire(push())
    build_firings(any_kiln.service)
    assert all_jobs(any_kiln) == []  # For all that others know, it is still planning.
    let_time_pass(any_kiln, Firing)
    build_firings(any_kiln.service)
    assert [job["id"] for job in all_jobs(any_kiln)] == [trigger.firings()[0]["job_id"]]


def test_a_builder_that_was_overtaken_makes_no_second_job(any_kiln, monkeypatch):
    while_planning(monkeypatch, lambda: (let_time_pass(any_kiln, Firing), build_firings(any_kiln.service)))
    firing = Trigger(any_kiln, "github").fire(push())
    assert [job["id"] for job in all_jobs(any_kiln)] == [firing["job_id"]]


def test_a_trigger_deleted_meanwhile_builds_nothing(any_kiln, monkeypatch):
    trigger = Trigger(any_kiln, "github")
    while_planning(monkeypatch, lambda: any_kiln.client.delete(trigger.path))
    assert trigger.fire(push())["code"] == "firing_not_found"
    assert all_jobs(any_kiln) == []


def test_a_bug_fails_one_firing_and_not_those_behind_it(kiln, monkeypatch):
    trigger = Trigger(kiln, "github")
    while_planning(monkeypatch, lambda: 1 / 0)
    trigger.send(push())
    trigger.fire(push())
    assert [(f["status"], f["reason"]) for f in trigger.firings()] == [
        ("submitted", None),
        ("failed", "internal_error"),
    ]


def test_a_failure_is_announced_and_a_redelivery_tries_again(any_kiln, receiver):
    endpoint = Endpoint(any_kiln, receiver.url, events=["firing.failed"])
    trigger = Trigger(any_kiln, "github", spec=any_kiln.spec(calibration={"dataset": "builtin:none"}))
    failed = trigger.fire(push(), delivery="one")
    assert (failed["status"], failed["problems"][0]["field"]) == ("failed", "calibration.dataset")
    assert [delivery["payload"]["data"] for delivery in endpoint.deliveries()] == [failed]

    any_kiln.client.patch(trigger.path, json={"spec": any_kiln.spec(), "enabled": False})
    assert trigger.fire(push(), delivery="one")["reason"] == "trigger_disabled"
    any_kiln.client.patch(trigger.path, json={"enabled": True})
    built = trigger.fire(push(), delivery="one")
    assert (built["id"], built["status"], built["problems"]) == (failed["id"], "submitted", [])
