"""`quantkiln jobs`: the jobs of the server at QUANTKILN_URL."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from app.cli.output import AsJson, errors_as_json, print_json, print_problems, stderr, stdout
from app.core.errors import Problem, QuantkilnError
from app.core.states import JobStatus

if TYPE_CHECKING:
    from app.cli.client import Client, Document

jobs = typer.Typer(help="The jobs of the server at QUANTKILN_URL.", no_args_is_help=True)

JobId = Annotated[str, typer.Argument(metavar="JOB", help="Its id.")]

_PAGE = 100


@jobs.command("list")
def list_(
    status: Annotated[JobStatus | None, typer.Option(help="Only jobs with this status.")] = None,
    search: Annotated[str, typer.Option(help="Words in the id, model, method, backend or metadata.")] = "",
    limit: Annotated[int, typer.Option(min=1, help="The most jobs to list.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    found: list[Document] = []
    query = {"q": search} | ({"status": status.value} if status else {})
    has_more = True
    with _server(as_json) as client:
        while has_more and len(found) < limit:
            paging = {"limit": min(limit - len(found), _PAGE)} | ({"after": found[-1]["id"]} if found else {})
            page = client.call("GET", "/v1/jobs", params=query | paging)
            found += page["data"]
            has_more = page["has_more"]
    if as_json:
        print_json({"data": found, "has_more": has_more})
    elif not found:
        stderr.print("No job matches." if status or search else "There is no job yet. `quantkiln run` submits one.")
    else:
        _print_table(found)
        if has_more:
            stderr.print("There are more. Raise --limit to see them.")


@jobs.command()
def show(job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job as it stands."""
    with _server(as_json) as client:
        _print_job(client.call("GET", _path(job_id)), as_json)


@jobs.command()
def follow(job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job's progress until it ends. Exits 0 if it succeeded. Ctrl-C leaves it running."""
    with _server(as_json) as client:
        _follow(client, client.call("GET", _path(job_id)), as_json)


@jobs.command()
def logs(job_id: JobId) -> None:
    """Print the output of a job's steps so far."""
    with _server(as_json=False) as client:
        typer.echo(client.request("GET", f"{_path(job_id)}/logs").text, nl=False)


@jobs.command()
def cancel(job_id: JobId, as_json: AsJson = False) -> None:
    """Cancel a job. A running one ends once its worker has stopped every process."""
    with _server(as_json) as client:
        job = client.call("POST", f"{_path(job_id)}/cancel")
    if as_json:
        print_json(job)
    else:
        stderr.print(f"{job['id']} is {'cancelled' if job['status'] == 'cancelled' else 'being cancelled'}.")


@jobs.command()
def retry(
    job_id: JobId,
    then_follow: Annotated[bool, typer.Option("--follow", help="Go on as `jobs follow` does.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run a finished job again, from its checkpoint if that passed the audit. Prints the new job's id."""
    with _server(as_json) as client:
        job = client.call("POST", f"{_path(job_id)}/retry")
        if then_follow:
            stderr.print(f"Submitted {job['id']}")
            _follow(client, job, as_json)
        elif as_json:
            print_json(job)
        else:
            typer.echo(job["id"])


@jobs.command()
def download(
    job_id: JobId,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="For the checkpoint.", show_default="out/JOB_ID"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Download a job's checkpoint, and check each file's sha256. Files that are already there are kept."""
    from app.cli.runner import check_output, holds_model, save_checkpoint

    with _server(as_json) as client:
        job = client.call("GET", _path(job_id))
        if not JobStatus(job["status"]).is_final:
            hint = f"Wait for it with `quantkiln jobs follow {job['id']}`."
            raise QuantkilnError("job_not_finished", f"{job['id']} is still {job['status']}.", hint)
        if not job["artifact"]:
            message = f"{job['id']} has no checkpoint: it made none, or that was deleted."
            raise QuantkilnError("artifact_not_found", message, f"Make one with `quantkiln jobs retry {job['id']}`.")
        folder = (output or Path("out", job_id)).absolute()
        check_output(folder)
        if job["status"] != "succeeded" and output and holds_model(folder):
            message = f"{folder} holds a model, and {job['id']} did not succeed, so it does not replace that."
            raise QuantkilnError("output_exists", message, "Choose another --output.")
        save_checkpoint(client, job["artifact"], folder)
    if job["status"] != "succeeded":
        message = f"This checkpoint is of a {job['status']} job."
        print_problems([Problem(code="not_verified", message=message, hint="Inspect it; do not serve it.")], "warning")
    _print_job(job, as_json, folder)


@contextmanager
def _server(as_json: bool) -> Iterator["Client"]:
    from app.cli.client import Client
    from app.settings import load_settings

    with errors_as_json(as_json), closing(Client.from_settings(load_settings())) as client:
        yield client


def _path(job_id: str) -> str:
    if not re.fullmatch(r"[\w-]+", job_id, re.ASCII):
        raise QuantkilnError("job_not_found", f"There is no job {job_id!r:.200}.", "`quantkiln jobs list` has the ids.")
    return f"/v1/jobs/{job_id}"


def _follow(client: "Client", job: "Document", as_json: bool) -> None:
    from app.cli.follow import follow_job
    from app.cli.runner import explain_failure

    job = follow_job(client, job["id"])
    explain_failure(client, job)
    _print_job(job, as_json)
    raise typer.Exit(0 if job["status"] == "succeeded" else 1)


def _print_job(job: "Document", as_json: bool, folder: Path | None = None) -> None:
    from app.cli.follow import describe_activity
    from app.cli.summary import print_summary

    if as_json:
        print_json(job)
        return
    print_summary(job, folder)
    if not JobStatus(job["status"]).is_final:
        stdout.print(f"  {'Now':<12}{describe_activity(job)}", soft_wrap=True)


def _print_table(found: list["Document"]) -> None:
    """No line is cut or folded, so that an id can be copied and a row found with grep."""
    table = Table("Id", "Status", "Verdict", "Method", "Created", "Model", box=None, pad_edge=False)
    for job in found:
        verdict = "" if job["verdict"] in (job["status"], "pending") else job["verdict"]
        created = f"{datetime.fromisoformat(job['created_at']).astimezone():%Y-%m-%d %H:%M}"
        table.add_row(job["id"], job["status"], verdict, job["plan"]["method"]["type"], created, job["spec"]["model"])
    table.width = stdout.measure(table, options=stdout.options.update_width(2000)).maximum
    stdout.print(table, crop=False)
