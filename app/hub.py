"""Find a model, on the Hub or in a folder, and read its config and headers without its weights."""

import hashlib
import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from app.core.errors import QuantkilnError
from app.core.hub_errors import call_hub
from app.core.model.files import CONFIG_FILE, ModelFiles, read_model
from app.core.model.folder import fingerprint_of, folder_reader, read_folder, reading, real_files
from app.core.model.located import LocatedModel, ModelRef, license_in_card, license_of, template_text
from app.core.spec.recipe import Calibration
from app.core.webhooks import is_documentation

_TIMEOUT_SECONDS = 20
_ATTEMPTS = 2  # A request is waiting. Workers try for longer.


def locate_model(
    name: str, revision: str | None, *, token: str | None, roots: Sequence[Path] | None, field: str = "model"
) -> LocatedModel:
    """`name` is a Hub id or an absolute folder path. `roots=None` allows any folder."""
    try:
        if Path(name).is_absolute():
            return _locate_folder(Path(name), revision, roots)
        return call_hub(lambda: _locate_on_hub(name, revision, token), name, "model", attempts=_ATTEMPTS)
    except QuantkilnError as error:
        if error.problem.field == "model":
            error.problem = error.problem.model_copy(update={"field": field})
        raise


def check_dataset(calibration: Calibration, token: str | None) -> str | None:
    """The commit of a Hub data set, or why it cannot be read."""
    from huggingface_hub import HfApi

    api, name = HfApi(token=token or False), calibration.dataset

    def look_up() -> str | None:
        info = api.dataset_info(name, timeout=_TIMEOUT_SECONDS, expand=["sha", "gated"])
        if info.gated:
            api.auth_check(name, repo_type="dataset")
        return info.sha

    return call_hub(look_up, name, "calibration.dataset", kind="dataset", attempts=_ATTEMPTS)


def content_id(repo: str, commit: str, token: str | None) -> str | None:
    """Equal for commits that agree in every file that a job reads. None when the Hub, or a mirror, gives no ids."""
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url

    def etag_of(name: str) -> str | None:  # A mirror may list no ids. A file's ETag is the same id.
        return get_hf_file_metadata(hf_hub_url(repo, name, revision=commit), token=token or False).etag

    def look_up() -> str | None:
        api = HfApi(token=token or False)
        info = api.model_info(repo, revision=commit, files_metadata=True, timeout=_TIMEOUT_SECONDS)
        listed = {file.rfilename: file for file in info.siblings or ()}
        files, _ = _read_commit(repo, str(info.sha), tuple((name, f.size or 0) for name, f in listed.items()), token)
        names = [CONFIG_FILE, *files.weight_files, *(name for name in files.side_files if not is_documentation(name))]
        ids = {name: lfs.sha256 if (lfs := listed[name].lfs) else listed[name].blob_id for name in names}
        ids = {name: found or etag_of(name) for name, found in ids.items()}
        return hashlib.sha256(json.dumps(ids).encode()).hexdigest() if all(ids.values()) else None

    return call_hub(look_up, repo, "model", attempts=_ATTEMPTS)


def _locate_folder(folder: Path, revision: str | None, roots: Sequence[Path] | None) -> LocatedModel:
    if revision not in (None, "main"):
        message = f"{folder} is a folder, and a folder has no revision `{revision}`."
        raise QuantkilnError("revision_not_found", message, "Remove `revision`, or name a Hub model.", "revision")
    files = read_folder(folder, roots)
    read_start = folder_reader(folder, roots)
    with reading(folder):
        stated = license_in_card(read_start) if "README.md" in files.sizes else None
        fingerprint = fingerprint_of(real_files(folder, files, roots))
        template = template_text(files, read_start)
    return LocatedModel(ModelRef(id=str(folder), fingerprint=fingerprint, license=stated), files, template)


def _locate_on_hub(repo: str, revision: str | None, token: str | None) -> LocatedModel:
    from huggingface_hub import HfApi  # Slow to import, and a folder needs none of it.

    info = HfApi(token=token or False).model_info(
        repo, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS
    )
    commit = str(info.sha)
    sizes = tuple((file.rfilename, file.size or 0) for file in info.siblings or ())
    stated = license_of(info.card_data.to_dict() if info.card_data else None)
    ref = ModelRef(id=repo, commit=commit, fingerprint=commit, license=stated)
    return LocatedModel(ref, *_read_commit(repo, commit, sizes, token))


@lru_cache(maxsize=8)  # A commit never changes, and a form asks for a plan on every edit.
def _read_commit(
    repo: str, commit: str, sizes: tuple[tuple[str, int], ...], token: str | None
) -> tuple[ModelFiles, str]:
    from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    def read_start(name: str, count: int) -> bytes:
        url = hf_hub_url(repo, name, revision=commit)
        headers = build_hf_headers(token=token or False) | {"Range": f"bytes=0-{count - 1}"}
        data = bytearray()
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
        ) as reply:
            if reply.is_error:
                reply.read()
                hf_raise_for_status(reply)
            for chunk in reply.iter_bytes():  # A mirror may ignore Range and send the whole file.
                data += chunk
                if len(data) >= count:
                    break
        return bytes(data[:count])

    def size_of(name: str) -> int:  # A mirror may list files without their sizes.
        return get_hf_file_metadata(hf_hub_url(repo, name, revision=commit), token=token or False).size or 0

    known = {name: size_of(name) if not size and name.endswith(".safetensors") else size for name, size in sizes}
    files = read_model(repo, known, read_start)
    return files, template_text(files, read_start)
