"""Send a checkpoint that passed the gate, and its card, to a Hub repository in one commit."""

import os
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError

from app.core.card import render_card
from app.core.errors import QuantkilnError
from app.core.manifest import CARD_FILE
from app.core.reports import Publication
from app.core.spec.publish import PUBLISH_TOKEN_VARIABLE, Publish
from app.core.text import format_bytes, some_of
from workers.steps.context import StepContext, run_step

_HUB_OWN_FILES = {".gitattributes"}
_RETRY = "`retry` verifies and publishes again without quantizing again."


def publish(context: StepContext) -> None:
    target = context.spec.publish
    if target is None:
        return
    reports = context.request.reports
    if not all(reports.get(name, {}).get("passed") is True for name in ("audit", "verification")):
        message = "The checkpoint has not passed both the audit and the quality gate, so it is not published."
        raise QuantkilnError("not_verified", message, "See the job's reports for what it missed.", "publish")
    # Without a token of its own, the client would fall back on whichever one this machine has saved.
    if not (token := os.environ.get(PUBLISH_TOKEN_VARIABLE, "").strip()):
        hint = f"Have the operator set {PUBLISH_TOKEN_VARIABLE} on the verify workers. {_RETRY}"
        raise QuantkilnError("publish_token_missing", "This worker has no token to publish with.", hint, "publish")

    folder = context.workspace.checkpoint
    files: dict[str, Path | bytes] = {
        path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()
    }
    files[CARD_FILE] = render_card(context.spec, context.plan, reports).encode()
    try:
        context.report("publication", _upload(context, HfApi(token=token), target, files))
    except (QuantkilnError, MemoryError):
        raise
    except Exception as error:  # The client passes on whatever its HTTP library and its uploader raise.
        raise _explained(error, target, token) from None


def _upload(context: StepContext, api: HfApi, target: Publish, files: dict[str, Path | bytes]) -> Publication:
    context.progress(f"Preparing {target.repo}")
    url = api.create_repo(target.repo, private=target.private, exist_ok=True)
    repo = api.model_info(target.repo, timeout=60)
    if bool(repo.private) != target.private:
        actual = "private" if repo.private else "public"
        message = f"{target.repo} exists and is {actual}, but `publish.private` is {str(target.private).lower()}."
        hint = "Make the two agree, or name another repository."
        raise QuantkilnError("publish_visibility_mismatch", message, hint, "publish.private")
    present = {file.rfilename for file in repo.siblings or ()} - _HUB_OWN_FILES
    # A worker that died after its commit leaves the repository to the job's next attempt.
    signature = f"Quantkiln job {context.request.job_id}"
    if present and not target.overwrite and not api.list_repo_commits(target.repo)[0].title.endswith(signature):
        message = f"{target.repo} already holds {some_of(sorted(present))}."
        hint = "Name another repository, or set `publish.overwrite: true` to replace its files."
        raise QuantkilnError("publish_repo_not_empty", message, hint, "publish.repo")

    additions = [CommitOperationAdd(name, content) for name, content in files.items()]
    size = sum(addition.upload_info.size for addition in additions)
    context.progress(f"Uploading {len(additions)} files, {format_bytes(size)}, to {target.repo}")
    # A stale shard or index beside the new weights would be loaded with them.
    deletions = [CommitOperationDelete(name, is_folder=False) for name in sorted(present - files.keys())]
    commit = api.create_commit(
        target.repo, [*additions, *deletions], commit_message=f"Upload from {signature}", parent_commit=repo.sha
    )
    # The Hub leaves out, without an error, whatever a .gitignore in the repository matches.
    arrived = {file.rfilename for file in api.model_info(target.repo, revision=commit.oid, timeout=60).siblings or ()}
    if missing := sorted(files.keys() - arrived):
        message = f"The Hub left {some_of(missing)} out of the commit to {target.repo}."
        raise QuantkilnError("publish_failed", message, f"Remove the repository's .gitignore. {_RETRY}", "publish")
    return Publication(
        repo=target.repo, url=str(url), commit=commit.oid, private=target.private, files=len(files), bytes=size
    )


def _explained(error: Exception, target: Publish, token: str) -> QuantkilnError:
    reason = " ".join(str(getattr(error, "server_message", None) or error).replace(token, "***").split())[:400]
    if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
        hint = f"{PUBLISH_TOKEN_VARIABLE} must be a token that may write to {target.repo}. {_RETRY}"
        return QuantkilnError("publish_denied", f"The Hub refused the token: {reason}", hint, "publish.repo")
    return QuantkilnError("publish_failed", f"Publishing to {target.repo} failed: {reason}", _RETRY, "publish")


if __name__ == "__main__":
    run_step(publish)
