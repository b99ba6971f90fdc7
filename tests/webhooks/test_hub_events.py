"""What the Hub's events, and generic calls that name a revision, build."""

import pytest

from app.db.webhooks import Firing
from app.services.webhooks.builds import build_firings
from tests.support.hub_history import REPO
from tests.webhooks.calls import Trigger, all_jobs, hub_event, let_time_pass

pytestmark = pytest.mark.slow


@pytest.fixture
def first(kiln, hub):
    return hub.commit({path.name: path.read_bytes() for path in kiln.model.iterdir()} | {"README.md": b"One"})


@pytest.fixture
def trigger(kiln):
    return Trigger(kiln, "huggingface")


def retrained(kiln, mark=b"\1"):
    """The same names, sizes and header."""
    return {"model.safetensors": (kiln.model / "model.safetensors").read_bytes()[:-1] + mark}


def test_the_pushed_commit_is_built_and_not_the_latest(kiln, hub, first, trigger):
    pushed = hub.commit(retrained(kiln))
    hub.commit(retrained(kiln, b"\2"))
    job = kiln.job(trigger.fire(hub_event(first, pushed, name=REPO.upper()))["job_id"])
    assert job["plan"]["source"]["commit"] == pushed
    assert job["spec"] == kiln.client.get(trigger.path).json()["spec"] | {"revision": pushed}

    replayed = trigger.fire(hub_event(first, pushed, headSha="e" * 40))
    assert (replayed["job_id"], replayed["times_received"], len(all_jobs(kiln))) == (job["id"], 2, 1)


def test_what_builds_nothing(kiln, first, trigger):
    discussion = {"event": {"scope": "discussion", "action": "create"}, "repo": {"type": "model", "name": REPO}}
    cases = [
        (hub_event(None, first, name="acme/other"), "other_repository"),
        (hub_event(None, first, type="dataset"), "other_repository"),
        (hub_event(None, first, "refs/pr/2"), "pull_request"),
        (hub_event(None, first, "refs/tags/v1"), "other_ref"),
        (hub_event(None, first, "refs/convert/parquet"), "other_ref"),
        (hub_event(first, None), "deletion"),
        (hub_event(None, None, scope="repo", action="delete"), "deletion"),
        (hub_event(None, None, scope="repo.config"), "other_event"),
        (discussion, "other_event"),
    ]
    firings = [trigger.fire(event) for event, _ in cases]
    assert [(f["status"], f["reason"]) for f in firings] == [("ignored", reason) for _, reason in cases]
    assert trigger.firings() == firings[::-1]
    assert all_jobs(kiln) == []


def test_a_merge_moves_the_pull_request_and_the_branch(first, trigger):
    event = hub_event(None, first)
    event["updatedRefs"] += hub_event(None, "b" * 40, "refs/pr/1")["updatedRefs"]
    firing = trigger.fire(event)
    assert (firing["status"], firing["ref"], firing["revision"]) == ("submitted", "refs/heads/main", first)


@pytest.mark.parametrize("lists_ids", [True, False], ids=["hub", "mirror"])
def test_only_files_that_a_job_reads_spend_a_gpu(kiln, hub, first, trigger, lists_ids):
    hub.lists_ids = lists_ids
    cases = [
        ({"README.md": b"Two"}, "model_unchanged"),
        ({"banner.png": b"", ".gitattributes": b"*", "onnx/model.onnx": b"", "model.gguf": b""}, "model_unchanged"),
        ({"checkpoint-500/model.safetensors": b"1"}, "model_unchanged"),
        (retrained(kiln) | {"README.md": b"Six"}, None),
        ({"chat_template.jinja": b"a"}, None),
        ({"chat_template.jinja": b"b"}, None),
        ({"chat_template.jinja": None}, None),
        ({"config.json": (kiln.model / "config.json").read_bytes() + b"\n"}, None),
        ({"README.md": None}, "model_unchanged"),
    ]
    for changes, reason in cases:
        assert trigger.fire(hub_event(hub.refs["main"], hub.commit(changes)))["reason"] == reason, list(changes)
    assert len(all_jobs(kiln)) == sum(reason is None for _, reason in cases)


def test_a_tag_on_what_was_built_builds_only_if_that_job_came_to_nothing(kiln, hub, first):
    trigger = Trigger(kiln, "huggingface", ref="*")
    job_id = trigger.fire(hub_event(None, first))["job_id"]
    readme = hub.commit({"README.md": b"Two"})
    tagged = trigger.fire(hub_event(None, readme, "refs/tags/v1"))
    assert (tagged["reason"], tagged["job_id"]) == ("already_built", job_id)

    kiln.client.post(f"/v1/jobs/{job_id}/cancel")
    assert trigger.fire(hub_event(None, readme, "refs/tags/v2"))["status"] == "submitted"
    kiln.client.patch(trigger.path, json={"spec": kiln.spec(model=REPO, method={"bits": 8})})
    assert trigger.fire(hub_event(None, readme, "refs/tags/v3"))["status"] == "submitted"


def test_an_upload_in_two_commits_builds_the_second(kiln, hub, trigger):
    half = hub.commit({"config.json": (kiln.model / "config.json").read_bytes()})
    failed = trigger.fire(hub_event(None, half))
    assert (failed["status"], failed["problems"][0]["code"]) == ("failed", "missing_weights")
    whole = hub.commit({path.name: path.read_bytes() for path in kiln.model.iterdir()})
    assert trigger.fire(hub_event(half, whole))["status"] == "submitted"


def test_a_mirror_with_no_content_ids_builds_and_says_why(kiln, hub, first, trigger):
    hub.lists_ids = hub.sends_etags = False
    firing = trigger.fire(hub_event(first, hub.commit(retrained(kiln))))
    assert firing["status"] == "submitted"
    assert "could not be compared" in firing["message"]


def test_an_outage_of_the_hub_delays_builds_and_keeps_their_order(kiln, hub, first, trigger):
    second = hub.commit(retrained(kiln))
    hub.status = 503
    waiting = trigger.fire(hub_event(None, first))
    assert (waiting["status"], waiting["reason"]) == ("pending", "hub_unavailable")
    hub.status = None
    assert trigger.fire(hub_event(first, second))["status"] == "pending"

    let_time_pass(kiln, Firing)
    build_firings(kiln.service)
    assert [job["spec"]["revision"] for job in all_jobs(kiln)] == [second, first]


def test_a_generic_call_chooses_the_revision_and_nothing_else(kiln, hub, first):
    trigger = Trigger(kiln, "generic", REPO, ref="main")
    readme = hub.commit({"README.md": b"Two"})
    hub.commit(retrained(kiln))
    reply = trigger.send({"revision": first, "model": "acme/other", "spec": {"trust_remote_code": True}})
    assert "not model, spec" in reply.json()["message"]
    assert trigger.fire({"revision": readme})["reason"] == "already_built"
    assert trigger.fire({"revision": "refs/pr/1"})["reason"] == "pull_request"
    assert trigger.fire({"ref": "refs/heads/dev"})["reason"] == "other_ref"
    assert trigger.fire({"revision": "nowhere"})["reason"] == "revision_not_found"
    [job] = all_jobs(kiln)
    assert job["spec"] == kiln.client.get(trigger.path).json()["spec"] | {"revision": first}
