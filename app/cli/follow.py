"""Showing a job as it runs, and its checkpoint as it arrives. All of it goes to standard error."""

import time
from datetime import timedelta
from pathlib import Path

from rich import progress
from rich.table import Column
from rich.text import Text

from app.cli.client import Client, Document
from app.cli.output import stderr
from app.core.states import JobStatus

_POLL_SECONDS = 0.5
_LINE_SECONDS = 10  # Without a terminal there is no bar, but a line this often.
_MARKS = {"succeeded": ("done  ", "green"), "failed": ("failed", "red")}
_NEWS = ("warning", "stage.reused", "stage.lost", "stage.released")


def follow_job(client: Client, job_id: str) -> Document:
    """Returns the job once it has ended."""
    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False, table_column=Column(ratio=2, no_wrap=True)),
        progress.BarColumn(bar_width=None, table_column=Column(ratio=1)),
        progress.TextColumn("{task.fields[count]}", markup=False),
        progress.TimeElapsedColumn(),
    )
    told: set[tuple[str, int, int]] = set()
    after, last_line, last_line_at = 0, "", 0.0
    with progress.Progress(
        *columns, console=stderr, transient=True, expand=True, disable=not stderr.is_terminal
    ) as bar:
        task = bar.add_task("", total=None, count="")
        while True:
            job = client.call("GET", f"/v1/jobs/{job_id}")
            after = _tell_news(client, job_id, after)
            _tell_finished_steps(job, told)
            if JobStatus(job["status"]).is_final:
                return job
            doing, now = _activity(job)
            count = _count(now)
            bar.tasks[0].total = now.get("total")  # `update` cannot unset it.
            bar.update(task, description=doing, completed=now.get("done") or 0, count=count)
            line = f"       {describe_activity(job)}"
            if bar.disable and line != last_line and time.monotonic() - last_line_at > _LINE_SECONDS:
                stderr.print(line, soft_wrap=True)
                last_line, last_line_at = line, time.monotonic()
            time.sleep(_POLL_SECONDS)


def download_with_progress(client: Client, artifact: Document, folder: Path) -> None:
    columns = ("Downloading", progress.BarColumn(), progress.DownloadColumn(True), progress.TimeRemainingColumn())
    with progress.Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        task = bar.add_task("", total=artifact["size"])
        client.download(artifact, folder, lambda count: bar.advance(task, count))


def describe_activity(job: Document) -> str:
    doing, now = _activity(job)
    return f"{doing} {_count(now)}".rstrip()


def _tell_news(client: Client, job_id: str, after: int) -> int:
    while True:
        page = client.call("GET", f"/v1/jobs/{job_id}/events", params={"after": after})
        for event in page["data"]:
            after = event["id"]
            if event["type"] in _NEWS:
                stderr.print(Text.assemble(("note   ", "yellow"), event["message"]), soft_wrap=True)
        if not page["has_more"]:
            return after


def _tell_finished_steps(job: Document, told: set[tuple[str, int, int]]) -> None:
    for stage in job["stages"]:
        for index, step in enumerate(stage["steps"]):
            key = (stage["name"], stage["attempts"], index)
            if step["status"] in _MARKS and key not in told:
                told.add(key)
                took = "" if step["seconds"] is None else f"{step['seconds']:7.1f} s"
                stderr.print(Text.assemble(_MARKS[step["status"]], f" {step['name']:<9}", (took, "dim")))


def _activity(job: Document) -> tuple[str, Document]:
    if job["waiting"]:
        return f"waiting: {job['waiting']['message']}", {}
    stage = next((stage for stage in job["stages"] if stage["status"] == "running"), None)
    if not stage or not stage["progress"]:
        return "starting", {}
    return f"{stage['step'] or stage['name']}: {stage['progress']['message']}", stage["progress"]


def _count(now: Document) -> str:
    if not now.get("total") or now.get("done") is None:
        return ""
    count = f"{now['done']}/{now['total']}" if now["total"] < 100_000 else f"{now['done'] / now['total']:.0%}"
    left = now.get("seconds_left")
    return count if left is None else f"{count}, {timedelta(seconds=round(left))} left"
