"""One job from start to end, over HTTP whether the service is remote or embedded."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from app.cli.client import Client, Document
from app.cli.follow import download_with_progress, follow_job
from app.cli.output import print_problems, stderr
from app.core.errors import Problem, QuantkilnError
from app.core.manifest import CARD_FILE
from app.core.model.files import CONFIG_FILE, INDEX_FILE
from app.core.processes import interrupt_on_sigterm
from app.core.spec import Spec
from app.settings import Settings, load_settings

_LOG_LINES = 20


def run_job(spec: Spec, output: Path | None) -> tuple[Document, Path | None]:
    """The job as it ended, and the folder that its checkpoint is in."""
    settings = load_settings()
    check_output(output or Path("out", "job"))
    interrupt_on_sigterm()
    with _client_for(spec, settings) as client:
        job = client.submit(spec)
        stderr.print(f"Submitted {job['id']}")
        print_problems([Problem(**warning) for warning in job["plan"]["warnings"]], "warning")
        try:
            job = follow_job(client, job["id"])
        except KeyboardInterrupt:
            if settings.url:
                stderr.print(f"No longer following. {job['id']} goes on at {settings.url}.", soft_wrap=True)
                raise
            stderr.print("Cancelling.")
            client.call("POST", f"/v1/jobs/{job['id']}/cancel")
            return follow_job(client, job["id"]), None
        explain_failure(client, job)
        folder = (output or Path("out", job["id"])).absolute()
        if not job["artifact"] or (job["status"] != "succeeded" and holds_model(folder)):
            return job, None
        save_checkpoint(client, job["artifact"], folder)
        return job, folder


def explain_failure(client: Client, job: Document) -> None:
    if job["status"] == "failed":
        lines = client.request("GET", f"/v1/jobs/{job['id']}/logs").text.splitlines()[-_LOG_LINES:]
        stderr.print("The log ends with:", *(f"  {line}" for line in lines), sep="\n", style="dim", soft_wrap=True)


def save_checkpoint(client: Client, artifact: Document, folder: Path) -> None:
    download_with_progress(client, artifact, folder)
    _remove_stale_weights(folder, artifact)


@contextmanager
def _client_for(spec: Spec, settings: Settings) -> Iterator[Client]:
    if settings.url:
        with closing(Client.from_settings(settings)) as client:
            yield client
        return
    stderr.print(f"Starting the embedded service in {settings.home}", soft_wrap=True)
    from app.cli.embedded import service_for

    with service_for(spec, settings) as (url, key), closing(Client(url, key, trust_env=False)) as client:
        yield client


def check_output(folder: Path) -> None:
    """Before the job, not after it. An earlier download may be replaced, but no other model."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise QuantkilnError("output_unwritable", f"{nearest} is not a writable folder.", "Choose another --output.")
    card = folder / CARD_FILE
    if holds_model(folder) and not (card.is_file() and b"\n- quantkiln\n" in card.read_bytes()):
        message = f"{folder} holds a model that Quantkiln did not make."
        raise QuantkilnError("output_exists", message, "Choose another --output.")


def holds_model(folder: Path) -> bool:
    return (folder / CONFIG_FILE).exists() or any(folder.glob("*.safetensors"))


def _remove_stale_weights(folder: Path, artifact: Document) -> None:
    """A loader would pick up what an earlier download left, and serve something that was never verified."""
    wanted = {file["path"] for file in artifact["files"]}
    for pattern in ("*.safetensors", INDEX_FILE, "quantize_config.json"):
        for path in folder.glob(pattern):
            if path.name not in wanted:
                path.unlink()
