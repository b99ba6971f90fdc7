"""The service's own figures, on real PostgreSQL, Valkey and SeaweedFS, with stand-in steps.

python -m benchmarks.service_figures history|wake|download
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from unittest.mock import patch

import psutil
from sqlalchemy import select, text

from app.db.engine import Database
from app.db.models import Checkpoint, Job
from app.storage import open_store
from tests.support.deployment import Deployment
from tests.support.servers import S3, Postgres, Redis

HISTORIES = (10_000, 100_000)


def p95(values: list[float]) -> float:
    return statistics.quantiles(values, n=20)[-1]


def new_site(stack: ExitStack, **variables: object) -> Deployment:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    site = stack.enter_context(Deployment(folder, QUANTKILN_READS_PER_MINUTE=0, **variables))
    site.cli("migrate")
    site.api = site.start_api()
    return site


def one_job(site: Deployment, **fields: object) -> dict:
    worker = site.start_worker("quantize")
    job = site.wait(site.submit(verify=None, **fields))
    worker.terminate()
    worker.wait()
    return job


def multiply_job(url: str, count: int) -> None:
    """Copy the one finished job, with its attempt, artifact and events."""
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})"
    job_id = "'job_' || CAST(1000000 + i AS TEXT)"
    own = {"jobs": {"id": job_id}, "stage_runs": {}, "events": {}, "artifacts": {"id": f"'art_' || {job_id}"}}
    with Database(url, stall_seconds=600).write() as session:
        for table, changed in own.items():
            columns = {c.name: f'"{c.name}"' for c in Job.metadata.tables[table].c if c.name != "id"}
            columns |= changed | ({} if table == "jobs" else {"job_id": job_id})
            names, values = ", ".join(f'"{name}"' for name in columns), ", ".join(columns.values())
            only = "WHERE type LIKE 'job.%'" if table == "events" else ""
            session.execute(text(f"{numbers} INSERT INTO {table} ({names}) SELECT {values} FROM {table}, n {only}"))
        session.execute(text("ANALYZE"))


def history(stack: ExitStack, options: argparse.Namespace) -> None:
    """Two servers answer in turn, so that both meet the same load."""
    postgres = None if options.sqlite else stack.enter_context(Postgres())
    sites = {}
    for count in HISTORIES:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "db")
        url = stack.enter_context(postgres.database()) if postgres else f"sqlite:///{file}"
        sites[count] = new_site(stack, QUANTKILN_DATABASE_URL=url)
        one_job(sites[count])
        multiply_job(url, count)
    paths = {
        "get": "/v1/jobs/{}",
        "list": "/v1/jobs",
        "list, a later page": "/v1/jobs?after={}",
        "list, by status": "/v1/jobs?status=succeeded&after={}",
        "metrics": "/metrics",
    }
    for name, path in paths.items():
        times: dict[int, list[float]] = {count: [] for count in HISTORIES}
        for _ in range(options.requests):
            for count, site in sites.items():
                started = time.perf_counter()
                site.client.get(path.format(f"job_{1_000_000 + random.randint(100, count)}")).raise_for_status()
                times[count].append(1000 * (time.perf_counter() - started))
        few, many = (p95(times[count][10:]) for count in HISTORIES)
        print(f"{name}: p95 {few:.1f} ms with 10,000 jobs, {many:.1f} ms with 100,000: {many / few:.2f} times")


def wake(stack: ExitStack, _: argparse.Namespace) -> None:
    database = stack.enter_context(stack.enter_context(Postgres()).database())
    site = new_site(stack, QUANTKILN_DATABASE_URL=database, QUANTKILN_BROKER_URL=stack.enter_context(Redis()).url)
    site.start_worker("quantize")
    waits = []
    for _ in range(30):
        time.sleep(random.uniform(0.5, 1.5))
        job = site.wait(site.submit(verify=None, metadata={"steps": ["quantize"]}))
        created, started = (datetime.fromisoformat(job[name]) for name in ("created_at", "started_at"))
        waits.append(1000 * (started - created).total_seconds())
    print(f"queued to running: median {statistics.median(waits):.0f} ms, worst {max(waits):.0f} ms, of {len(waits)}")


def download(stack: ExitStack, options: argparse.Namespace) -> None:
    variables = {}
    if options.s3:
        s3 = stack.enter_context(S3())
        variables = {"QUANTKILN_STORAGE_URL": s3.new_url(), **s3.environment}
        stack.enter_context(patch.dict(os.environ, variables))
    site = new_site(stack, **variables)
    job, size = one_job(site), int(options.gigabytes * 1e9)
    with (site.folder / "weights").open("wb") as weights:
        weights.truncate(size)
    with Database(f"sqlite:///{site.home}/quantkiln.db").write() as session:
        checkpoint = session.scalars(select(Checkpoint)).one()
        checkpoint.files = [{"path": "model.safetensors", "size": size, "sha256": ""}]
    store = open_store(variables.get("QUANTKILN_STORAGE_URL", str(site.home / "store")))
    store.put(f"checkpoints/{checkpoint.id}/files/model.safetensors", site.folder / "weights", lambda _: None)

    api = psutil.Process(site.api.pid)
    for route in ("files/model.safetensors", "archive"):
        memory, received, started = [api.memory_info().rss], 0, time.perf_counter()
        with site.client.stream("GET", f"/v1/artifacts/{job['artifact']['id']}/{route}") as reply:
            for piece in reply.iter_raw():
                if (received := received + len(piece)) > len(memory) * 5e7:
                    memory.append(api.memory_info().rss)
        print(
            f"{route}: {received / 1e9:.1f} GB in {time.perf_counter() - started:.0f} s; "
            f"the API held {memory[0] / 1e6:.0f} MB before and {max(memory) / 1e6:.0f} MB at most"
        )


def main() -> None:
    figures = {figure.__name__: figure for figure in (history, wake, download)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=figures)
    parser.add_argument("--sqlite", action="store_true", help="history: instead of PostgreSQL")
    parser.add_argument("--requests", type=int, default=300, help="history: of each kind")
    parser.add_argument("--s3", action="store_true", help="download: instead of a folder")
    parser.add_argument("--gigabytes", type=float, default=10, help="download")
    options = parser.parse_args()
    with ExitStack() as stack:
        figures[options.figure](stack, options)
        print(f"load {psutil.getloadavg()[0]:.1f} on {psutil.cpu_count()} cores")


if __name__ == "__main__":
    main()
