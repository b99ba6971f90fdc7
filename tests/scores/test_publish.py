import pytest

from app.core.card import render_card
from app.core.errors import InvalidSpecError
from app.core.hardware import Stage
from app.core.protocol import Workspace
from app.core.spec.publish import PUBLISH_TOKEN_VARIABLE
from tests.scores import jobs
from tests.support.hub_server import WRITE_TOKEN, Repo, running_hub
from tests.support.steps import Build
from workers.steps.catalog import PUBLISH, steps_of

slow = pytest.mark.slow

FILES = {"config.json": b"{}", "model.safetensors": bytes(range(256)) * 99, "additional_chat_templates/a.jinja": b"a"}
REPO = "us/Ours"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub() as hub:
        for name, value in (hub.environment(tmp_path / "hf") | {PUBLISH_TOKEN_VARIABLE: WRITE_TOKEN}).items():
            monkeypatch.setenv(name, value)
        yield hub


@pytest.fixture
def build(tmp_path):
    def build(reports=None, **publish):
        workspace = Workspace(tmp_path)
        for name, content in FILES.items():
            (workspace.checkpoint / name).parent.mkdir(parents=True, exist_ok=True)
            (workspace.checkpoint / name).write_bytes(content)
        return Build(jobs.spec(publish={"repo": REPO} | publish), jobs.plan(), workspace, reports or jobs.reports())

    return build


def test_publishing_comes_last_and_alone_has_the_token():
    *others, last = steps_of(Stage.VERIFY, jobs.spec(publish={"repo": REPO}))
    assert (last, last.secrets) == (PUBLISH, (PUBLISH_TOKEN_VARIABLE,))
    assert not any(PUBLISH_TOKEN_VARIABLE in step.secrets for step in others)
    assert PUBLISH not in steps_of(Stage.VERIFY, jobs.spec())


@pytest.mark.parametrize(
    "fields",
    [{"publish": {"repo": REPO}, "verify": None}, *({"publish": {"repo": r}} for r in ("a", "a/../b", "a/b--c"))],
)
def test_invalid_specs(fields):
    with pytest.raises(InvalidSpecError) as caught:
        jobs.spec(**fields)
    assert caught.value.problem.field.startswith("publish")


@slow
def test_checkpoint_and_card_arrive_privately_and_a_second_attempt_succeeds(hub, build):
    job = build().run(PUBLISH)
    repo, card = hub.repos[REPO], render_card(job.spec, job.plan, job.reports)
    assert repo.files == FILES | {"README.md": card.encode(), ".gitattributes": repo.files[".gitattributes"]}
    assert repo.private
    assert f"vllm serve {REPO}" in card
    publication = job.reports["publication"]
    assert (publication["commit"], publication["url"], publication["files"]) == (repo.sha, f"{hub.url}/{REPO}", 4)
    assert WRITE_TOKEN not in job.run(PUBLISH).log(PUBLISH)


@slow
def test_overwrite_removes_stale_shards(hub, build):
    hub.repos[REPO] = Repo({"model-00001-of-00002.safetensors": b"old", "config.json": b"old"})
    build(private=False, overwrite=True).run(PUBLISH)
    assert hub.repos[REPO].files.keys() == {*FILES, "README.md"}


@slow
@pytest.mark.parametrize(
    ("files", "private", "code"),
    [({}, False, "publish_visibility_mismatch"), ({"config.json": b"theirs"}, True, "publish_repo_not_empty")],
)
def test_an_existing_repository_is_left_alone(hub, build, files, private, code):
    hub.repos[REPO] = Repo(dict(files), private)
    assert build().try_step(PUBLISH).error.code == code
    assert (hub.repos[REPO].files, hub.large_files) == (files, {})


@slow
def test_a_checkpoint_that_missed_the_gate_is_not_sent(hub, build):
    assert build(jobs.reports(passed=False)).try_step(PUBLISH).error.code == "not_verified"
    assert hub.repos == {}


@slow
@pytest.mark.parametrize(("token", "code"), [("", "publish_token_missing"), ("hf_read_only", "publish_denied")])
def test_only_the_operators_token_is_used(hub, build, monkeypatch, token, code):
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    monkeypatch.setenv(PUBLISH_TOKEN_VARIABLE, token)
    assert build().try_step(PUBLISH).error.code == code
    assert hub.repos == {}


@slow
def test_a_hub_that_fails_is_named(hub, build):
    hub.refuse_commits = True
    result = build().try_step(PUBLISH)
    assert (result.error.code, result.reports) == ("publish_failed", {})
    assert "maintenance" in result.error.message
