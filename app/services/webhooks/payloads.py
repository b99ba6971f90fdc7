"""What an event asks for. Nothing in a payload reaches a job but a revision."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Annotated, TypeVar
from urllib.parse import unquote_to_bytes

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from app.core.errors import QuantkilnError
from app.core.text import some_of
from app.core.webhooks import TriggerKind, is_documentation
from app.db.webhooks import Trigger

BRANCH, TAG = "refs/heads/", "refs/tags/"

_MOST_COMMITS_LISTED = 2048  # GitHub cuts a push's list off there.
_FORM_PAYLOAD = re.compile(rb"payload=([^&]*)")

Payload = TypeVar("Payload", bound=BaseModel)


@dataclass(frozen=True)
class Reading:
    event: str
    message: str = "Recorded, and about to be planned."
    reason: str | None = None  # Set when nothing is to be built.
    repository: str | None = None
    ref: str | None = None
    commit: str | None = None
    revision: str | None = None
    previous_revision: str | None = None

    def ignored(self, reason: str, message: str) -> "Reading":
        return replace(self, reason=reason, message=message)


def _git_name(name: str) -> str:
    if ".." in name or name.startswith((".", "/")):
        raise ValueError("git allows no such name")
    return name


Text = Annotated[str, Field(max_length=256)]
GitName = Annotated[str, Field(max_length=256, pattern=r"^[^\x00-\x20~^:?*\[\\]+$"), AfterValidator(_git_name)]
Sha = Annotated[str, Field(pattern=r"^[0-9a-f]{7,64}$")]


class _HubAction(BaseModel):
    scope: Text
    action: Text


class _HubRepo(BaseModel):
    type: Text
    name: Text


class _HubRef(BaseModel):
    ref: Text
    old: Sha | None = Field(default=None, alias="oldSha")
    new: Sha | None = Field(default=None, alias="newSha")


class _HubEvent(BaseModel):
    event: _HubAction
    repo: _HubRepo
    refs: list[_HubRef] | None = Field(default=None, alias="updatedRefs")


class _GitHubRepository(BaseModel):
    full_name: Text | None = None
    default_branch: Text = "main"


class _GitHubEvent(BaseModel):
    repository: _GitHubRepository = _GitHubRepository()


class _Commit(BaseModel):
    added: list[str] = []
    removed: list[str] = []
    modified: list[str] = []


class _Push(_GitHubEvent):
    ref: GitName
    after: Sha
    deleted: bool = False
    forced: bool = False
    commits: list[_Commit] = []


class _ReleaseFacts(BaseModel):
    tag_name: GitName
    target_commitish: Text = ""
    draft: bool = False


class _Release(_GitHubEvent):
    action: Text
    release: _ReleaseFacts


class _Call(BaseModel):
    model_config = ConfigDict(extra="allow")

    revision: GitName | None = None
    ref: GitName | None = None


def read_event(trigger: Trigger, headers: Mapping[str, str], body: bytes) -> Reading:
    if trigger.kind is TriggerKind.HUGGINGFACE:
        return _read_hub(trigger, _parse(_HubEvent, body))
    if trigger.kind is TriggerKind.GENERIC:
        return _read_call(trigger, _parse(_Call, body.strip() or b"{}"))
    if form := _FORM_PAYLOAD.match(body):
        body = unquote_to_bytes(form[1].replace(b"+", b" "))
    return _read_github(trigger, headers.get("x-github-event", "")[:64], body)


def is_branch_or_tag(ref: str) -> bool:
    return ref.startswith((BRANCH, TAG)) or not ref.startswith("refs/")


def _read_hub(trigger: Trigger, payload: _HubEvent) -> Reading:
    model = trigger.spec["model"]
    reading = Reading(f"{payload.event.scope}.{payload.event.action}", repository=payload.repo.name)
    if payload.repo.type != "model" or payload.repo.name.casefold() != model.casefold():
        message = f"The event is about the {payload.repo.type} {payload.repo.name}, and the trigger builds {model}."
        return reading.ignored("other_repository", message)
    if payload.event.action == "delete" and payload.event.scope.startswith("repo"):
        return reading.ignored("deletion", "A deletion builds nothing.")
    if not payload.refs or payload.event.scope not in ("repo", "repo.content"):
        return reading.ignored("other_event", f"`{reading.event}` moves no branch or tag.")
    wanted = trigger.ref or trigger.spec["revision"] or f"{BRANCH}main"
    readings = [
        _on_ref(replace(reading, ref=r.ref, commit=r.new, revision=r.new, previous_revision=r.old), wanted, not r.new)
        for r in payload.refs
    ]
    return next((reading for reading in reversed(readings) if not reading.reason), readings[0])


def _read_github(trigger: Trigger, event: str, body: bytes) -> Reading:
    if event == "push":
        reading = _read_push(trigger, _parse(_Push, body))
    elif event == "release":
        reading = _read_release(trigger, _parse(_Release, body))
    elif event:
        reading = Reading(event, repository=_parse(_GitHubEvent, body).repository.full_name)
        if event == "ping":
            return reading.ignored("ping", "The secret is right. A ping builds nothing.")
        reason = "pull_request" if event.startswith("pull_request") else "other_event"
        return reading.ignored(reason, f"Only pushes and releases build, and this is `{event}`.")
    else:
        raise _invalid("The header X-GitHub-Event is missing.")
    return replace(reading, revision=_short(reading.ref or "")) if trigger.revision_from_ref else reading


def _read_push(trigger: Trigger, push: _Push) -> Reading:
    deleted = push.deleted or not push.after.strip("0")
    reading = Reading(
        "push", repository=push.repository.full_name, ref=push.ref, commit=None if deleted else push.after
    )
    reading = _on_ref(reading, trigger.ref or BRANCH + push.repository.default_branch, deleted)
    changed = {path for commit in push.commits for path in (*commit.added, *commit.removed, *commit.modified)}
    # A forced push also takes away commits, which it does not list. A tag stands for all that came before it.
    tells_all = push.ref.startswith(BRANCH) and not push.forced and len(push.commits) < _MOST_COMMITS_LISTED
    if not reading.reason and tells_all and changed and all(map(is_documentation, changed)):
        return reading.ignored("documentation_only", f"The push changes only {some_of(sorted(changed)):.500}.")
    return reading


def _read_release(trigger: Trigger, payload: _Release) -> Reading:
    release = payload.release
    reading = Reading(f"release.{payload.action}", repository=payload.repository.full_name, ref=TAG + release.tag_name)
    # One release also arrives as `created`, and as `released` or `prereleased`.
    if payload.action != "published" or release.draft:
        return reading.ignored("other_event", "A release builds when it is published.")
    wanted = trigger.ref or BRANCH + payload.repository.default_branch
    return reading if _matches(BRANCH + _short(release.target_commitish), wanted) else _on_ref(reading, wanted)


def _read_call(trigger: Trigger, call: _Call) -> Reading:
    reading = Reading("call", ref=call.ref, revision=call.revision)
    if call.revision and not is_branch_or_tag(call.revision):
        return reading.ignored("pull_request", f"{call.revision} is not a branch, a tag or a commit.")
    if call.model_extra:
        unused = f"{some_of(sorted(call.model_extra)):.200}"
        reading = replace(reading, message=f"{reading.message} A payload chooses only the revision, not {unused}.")
    return _on_ref(reading, trigger.ref or "*") if call.ref else reading


def _on_ref(reading: Reading, wanted: str, deleted: bool = False) -> Reading:
    ref = reading.ref or ""
    if ref.startswith(("refs/pr/", "refs/pull/")):
        return reading.ignored("pull_request", f"{ref} is a pull request.")
    if deleted:
        return reading.ignored("deletion", f"{ref} was deleted.")
    if not _matches(ref, wanted):
        return reading.ignored("other_ref", f"The trigger follows {wanted}, not {ref}.")
    return reading


def _matches(ref: str, wanted: str) -> bool:
    """A short name stands for a branch or a tag."""
    both_full = ref.startswith("refs/") and wanted.startswith("refs/")
    return is_branch_or_tag(ref) and fnmatchcase(*((ref, wanted) if both_full else (_short(ref), _short(wanted))))


def _short(ref: str) -> str:
    return ref.removeprefix(BRANCH) if ref.startswith(BRANCH) else ref.removeprefix(TAG)


def _parse(model: type[Payload], body: bytes) -> Payload:
    try:
        return model.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = f"`{'.'.join(map(str, first['loc'])):.200}`" if first["loc"] else "The body"
        raise _invalid(f"{place} is not valid: {first['msg'].removeprefix('Value error, ')}.") from None


def _invalid(message: str) -> QuantkilnError:
    return QuantkilnError("invalid_payload", message, "Check that the trigger's `kind` is that of the sender.")
