"""What GitHub's events build."""

import json
from pathlib import Path
from urllib.parse import urlencode

import pytest

from tests.support.hub_history import REPO
from tests.webhooks.calls import Trigger, all_jobs, push

EXAMPLES = Path(__file__).resolve().parents[3] / "shared" / "data" / "webhooks"


def release(action="published", tag="v1", branch="main", **facts):
    return {"action": action, "release": {"tag_name": tag, "target_commitish": branch, **facts}}


@pytest.mark.skipif(not EXAMPLES.is_dir(), reason="octokit's example payloads are not in ../shared")
@pytest.mark.parametrize("as_form", [False, True])
def test_octokits_examples(kiln, as_form):
    trigger = Trigger(kiln, "github")

    def fire(name, event, readme=b"README.md"):
        body = (EXAMPLES / f"github_{name}payload.json").read_bytes().replace(b"README.md", readme)
        firing = trigger.fire(urlencode({"payload": body}).encode() if as_form else body, event=event)
        return firing["reason"] or firing["status"]

    assert fire("ping_", "ping") == "ping"
    assert fire("push_", "push") == "deletion"
    assert fire("push_with-new-branch.", "push") == "documentation_only"
    assert all_jobs(kiln) == []
    assert fire("push_with-new-branch.", "push", readme=b"config.json") == "submitted"
    assert fire("release_published.", "release") == "submitted"
    assert len(all_jobs(kiln)) == 2


@pytest.mark.slow
def test_which_events_build(kiln):
    cases = [
        (None, "push", push(), None),
        (None, "push", push("refs/heads/dev"), "other_ref"),
        (None, "push", push("refs/tags/main"), "other_ref"),
        (None, "push", push(deleted=True), "deletion"),
        (None, "push", push(after="0" * 40), "deletion"),
        (None, "push", push(files=["README.md", "docs/plot.PNG"]), "documentation_only"),
        (None, "push", push(files=["README.md", "train.py"]), None),
        (None, "push", push(files=["LICENSE.md"]), None),
        (None, "push", push(files=["README.md"], forced=True), None),
        (None, "push", push(files=["README.md"] * 2048), None),
        (None, "push", push(files=[]), None),
        (None, "pull_request", {"action": "opened"}, "pull_request"),
        (None, "create", {"ref": "main"}, "other_event"),
        (None, "release", release(), None),
        (None, "release", release(branch="dev"), "other_ref"),
        (None, "release", release(draft=True), "other_event"),
        *((None, "release", release(action), "other_event") for action in ("created", "released", "edited", "deleted")),
        ("main", "push", push("refs/heads/main-old"), "other_ref"),
        ("*", "push", push("refs/pull/1/head"), "pull_request"),
        ("*", "push", push("refs/notes/commits"), "other_ref"),
        ("release/*", "push", push("refs/heads/release/2"), None),
        ("refs/tags/v*", "push", push("refs/tags/v1", files=["README.md"]), None),
        ("refs/tags/v*", "push", push("refs/heads/v1"), "other_ref"),
        ("refs/tags/v*", "release", release(branch="a" * 40), None),
        ("refs/tags/v*", "release", release(tag="nightly"), "other_ref"),
    ]
    for ref, event, payload, reason in cases:
        firing = Trigger(kiln, "github", ref=ref).fire(payload, event=event)
        expected = ("ignored" if reason else "submitted", reason)
        assert (firing["status"], firing["reason"]) == expected, (ref, event, json.dumps(payload)[:300])
    assert len(all_jobs(kiln)) == sum(case[-1] is None for case in cases)


def test_a_tag_and_its_release_build_once(kiln):
    trigger = Trigger(kiln, "github", ref="v*")
    pushed, released = trigger.fire(push("refs/tags/v1")), trigger.fire(release(), event="release")
    assert (released["reason"], released["job_id"]) == ("already_built", pushed["job_id"])
    assert trigger.fire(release(tag="v2"), event="release")["status"] == "submitted"


@pytest.mark.slow
def test_a_github_commit_is_no_hub_revision(kiln, hub):
    tagged = hub.commit({path.name: path.read_bytes() for path in kiln.model.iterdir()})
    hub.refs["v1"] = tagged
    latest = hub.commit({"tokenizer.json": b"{ }"})

    def built(**fields):
        firing = Trigger(kiln, "github", REPO, ref="v*", **fields).fire(push("refs/tags/v1"))
        assert firing["commit"] == "a" * 40
        return kiln.job(firing["job_id"])["plan"]["source"]["commit"]

    assert built() == latest
    assert built(revision_from_ref=True) == tagged
