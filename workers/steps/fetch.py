"""Bring the planned models to this machine and link them into the workspace."""

import os
import shutil
from pathlib import Path

from app.core.errors import QuantkilnError
from app.core.hub_errors import call_hub
from app.core.model.files import CONFIG_FILE, INDEX_FILE, SINGLE_WEIGHTS_FILE, is_side_file, read_json
from app.core.model.folder import fingerprint_of, folder_reader, read_folder, real_files
from app.core.model.located import ModelRef
from app.core.paths import open_real
from app.core.text import format_bytes
from workers.steps.context import StepContext, run_step

_ATTEMPTS = 6


def fetch(context: StepContext) -> None:
    source = context.plan.source
    context.progress(f"Fetching {source.id} ({format_bytes(source.bytes)})")
    _bring(source, "model", context.workspace.source)
    if wrapper := context.plan.wrapper:
        context.progress(f"Fetching {wrapper.id}")
        _bring(wrapper, "wrapper_from", context.workspace.wrapper)


def _bring(model: ModelRef, field: str, target: Path) -> None:
    if model.commit:
        folder = call_hub(lambda: _download(model), model.id, field, attempts=_ATTEMPTS)
        read_folder(folder)  # A truncated shard is named here, not in the middle of quantizing.
        target.symlink_to(folder)
    else:
        _pin_folder(model, field, target)


def _pin_folder(model: ModelRef, field: str, target: Path) -> None:
    """Copy the small files and link to where the weights really are, so that no later swap of a link is followed."""
    folder = Path(model.id)
    if not folder.is_dir():
        hint = "Mount the folder at the same path on the workers, or name a Hub model."
        raise QuantkilnError("model_not_found", f"This worker has no folder {folder}.", hint, field)
    changed = QuantkilnError("model_changed", f"{folder} changed after the job was planned.", "Submit it again.", field)
    try:
        files = read_folder(folder)
    except QuantkilnError as error:
        # Any other refusal could quote a file that a swapped link leads to.
        raise (error if error.problem.code == "model_unreadable" else changed) from None
    real, weights = real_files(folder, files), files.weight_files
    if fingerprint_of(real) != model.fingerprint:
        raise changed
    for name, path in real.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if name in weights:
            (target / name).symlink_to(path)
        else:
            with open_real(path) as original, (target / name).open("wb") as copy:
                shutil.copyfileobj(original, copy)


def _download(model: ModelRef) -> Path:
    """Only the files that a job reads: repositories often hold the same weights in several formats."""
    from glob import escape

    from huggingface_hub import HfApi

    api = HfApi(token=os.environ.get("HF_TOKEN") or False)
    names = [file.rfilename for file in api.model_info(model.id, revision=model.commit).siblings or ()]

    def download(wanted: list[str]) -> Path:
        patterns = [escape(name) for name in wanted]
        folder = Path(str(api.snapshot_download(model.id, revision=model.commit, allow_patterns=patterns)))
        # When the Hub fails, snapshot_download returns whatever is cached, however little that is.
        if not all((folder / name).exists() for name in wanted):
            raise ConnectionError("the download is incomplete")
        return folder

    small = [name for name in names if name == CONFIG_FILE or is_side_file(name)]
    if SINGLE_WEIGHTS_FILE in names:
        return download([*small, SINGLE_WEIGHTS_FILE])
    index = read_json(INDEX_FILE, folder_reader(download([*small, INDEX_FILE])))
    return download(sorted(set(index["weight_map"].values())))


if __name__ == "__main__":
    run_step(fetch)
