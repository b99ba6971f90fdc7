"""The service as real processes, started by its own commands."""

import json
import os
import re
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from app.core.states import Role
from app.db.engine import Database
from app.services.keys import create_key
from tests.support.kiln import JobCalls
from tests.support.servers import wait_for
from tests.support.standin.model import blank_llama

REPOSITORY = Path(__file__).resolve().parents[2]
FINAL = ("succeeded", "failed", "cancelled")

# Steps get an allow-listed environment, so the mark that finds every process of a deployment must be on that list.
_MARK = "XDG_QUANTKILN_TEST"


class Deployment(JobCalls):
    """Keyword arguments are environment variables. Leaving the `with` block ends every process."""

    def __init__(self, folder, **variables):
        self.folder, self.home = folder, folder / "home"
        self.model = blank_llama(folder / "models" / "llama")
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("QUANTKILN_")} | {
            _MARK: uuid.uuid4().hex,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")])),
            "QUANTKILN_HOME": str(self.home),
            "QUANTKILN_LOCAL_ROOTS": f"{folder}:{REPOSITORY / '.tools'}",
            "QUANTKILN_LOCK_DIR": str(folder / "locks"),
            "QUANTKILN_VLLM": "none",
            **{name: str(value) for name, value in variables.items()},
        }
        self.processes = {}
        self.url = self.key = self.client = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.send_signal(signal.SIGCONT)
            process.terminate()
        for process, log in self.processes.items():
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            if "PYTEST_VERSION" in os.environ:  # pytest shows it on a failure.
                print(f"--- {log.name}\n{self.output_of(process)[-3000:]}")
        for process in self.own_processes():
            with suppress(psutil.Error):
                process.kill()
        if self.client:
            self.client.close()

    def cli(self, *arguments, **variables):
        """Run `quantkiln` to its end."""
        command = [sys.executable, "-m", "app.cli", *map(str, arguments)]
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        return subprocess.run(command, env=environment, cwd=self.folder, capture_output=True, text=True)

    def spawn(self, module, *arguments, under=(), **variables):
        log = self.folder / f"{len(self.processes)}-{arguments[0].strip('-')}.log"
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        with log.open("wb") as output:
            command = [*under, sys.executable, "-m", module, *map(str, arguments)]
            process = subprocess.Popen(command, env=environment, cwd=self.folder, stdout=output, stderr=output)
        self.processes[process] = log
        return process

    def output_of(self, process):
        return self.processes[process].read_text(errors="replace")

    def up(self):
        """`quantkiln up`: the API and both real pools."""
        return self._serve("up", 0)

    def start_api(self):
        """`quantkiln api`. Started again, it keeps its port."""
        return self._serve("api", self.url.rpartition(":")[2] if self.url else 0)

    def start_worker(self, pool, real_steps=False, wait=True, **variables):
        """A real worker, by default with the stand-in steps. The process gets its `name`."""
        name = f"{pool}-{len(self.processes)}"
        start = ("app.cli", "worker") if real_steps else ("tests.support.standin",)
        process = self.spawn(*start, f"--pool={pool}", f"--name={name}", **variables)
        process.name = name
        if wait:
            self.wait_for_worker(process)
        return process

    def wait_for_worker(self, process):
        def registered():
            assert process.poll() is None, self.output_of(process)
            return process.name in [worker["name"] for worker in self.client.get("/v1/workers").json()["data"]]

        wait_for(registered, process.name, 300)

    def wait(self, job_id, seconds=300):
        """The job, once it has ended."""
        return wait_for(lambda: (job := self.job(job_id))["status"] in FINAL and job, f"{job_id} to end", seconds)

    def own_processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == self.environment[_MARK]:
                    found.append(process)
        return found

    def strays(self):
        """Processes of this deployment that the test did not start itself."""
        started = {process.pid for process in self.processes}
        return [process for process in self.own_processes() if process.pid not in started]

    @contextmanager
    def database(self):
        """Opened here, which is seconds quicker than a command."""
        home = self.environment["QUANTKILN_HOME"]
        database = Database(self.environment.get("QUANTKILN_DATABASE_URL") or f"sqlite:///{home}/quantkiln.db")
        yield database
        database.engine.dispose()

    def write_spec(self, **fields):
        path = self.folder / f"spec-{uuid.uuid4().hex[:8]}.json"
        path.write_text(json.dumps(self.spec(**fields)))
        return path

    def _serve(self, command, port):
        process = self.spawn("app.cli", command, f"--port={port}")

        def announced():
            assert process.poll() is None, self.output_of(process)
            return re.search(r"is up at (http://[\d.]+:\d+)\D", self.output_of(process))

        self.url = wait_for(announced, "the API", 300)[1]
        if self.client is None:
            with self.database() as database, database.write() as session:
                _, self.key = create_key(session, Role.ADMIN)
            headers = {"Authorization": f"Bearer {self.key}"}
            limits = httpx.Limits(keepalive_expiry=1)  # Well below uvicorn's, or a request could race its closing.
            self.client = httpx.Client(base_url=self.url, headers=headers, timeout=120, limits=limits, trust_env=False)
        return process
