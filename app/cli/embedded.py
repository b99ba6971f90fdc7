"""The whole service on this machine: the API in this process, and a worker process for each pool."""

import logging
import os
import secrets
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from glob import escape
from pathlib import Path
from typing import Self

from pydantic import SecretStr

from app.cli.web import listen, url_of, web_server
from app.core.errors import QuantkilnError
from app.core.hardware import Stage
from app.core.processes import WORKER_MODULE, module_command, with_import_path
from app.core.spec import Spec
from app.core.states import Role
from app.db.schema import require_schema
from app.services.context import Service, open_service
from app.services.keys import create_key, revoke_key
from app.services.transitions import stages_of
from app.services.workers import live_workers
from app.settings import Settings

_STOP_SECONDS = 20

log = logging.getLogger(__name__)


class LocalPools:
    """Workers that are started again when they die, and that stop when this process does, however it ends."""

    def __init__(
        self,
        service: Service,
        pools: Sequence[Stage] = tuple(Stage),
        options: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._service, self._pools, self._options = service, pools, options
        self._environment = with_import_path({**os.environ, **(variables or {})})
        self._environment.pop("QUANTKILN_API_KEY", None)  # Workers never call the API.
        self._suffix = f"{socket.gethostname()}-{secrets.token_hex(2)}"
        self._processes: dict[Stage, subprocess.Popen[bytes]] = {}
        self._stop = threading.Event()
        self._keeper = threading.Thread(target=self._keep_alive, daemon=True)

    def __enter__(self) -> Self:
        """Waits until they have registered, since a plan depends on what they report."""
        try:
            for pool in self._pools:
                self._start(pool)
            while not self._are_registered():
                time.sleep(0.05)
        except BaseException:
            self.__exit__()
            raise
        self._keeper.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        if self._keeper.is_alive():
            self._keeper.join()
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            try:
                process.communicate(timeout=_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _start(self, pool: Stage) -> None:
        options = [f"--pool={pool}", f"--name={pool}@{self._suffix}", "--attached", *self._options]
        self._processes[pool] = subprocess.Popen(
            module_command(WORKER_MODULE, *options),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=self._environment,
            start_new_session=True,  # Ctrl-C is for this process, which may first want to cancel its job.
        )

    def _are_registered(self) -> bool:
        for pool, process in self._processes.items():
            if process.poll() is not None:
                raise QuantkilnError("worker_failed", f"The {pool} worker did not start.", "Its own message is above.")
        with self._service.db.read() as session:
            names = {worker.name for worker in live_workers(session)}
        return all(f"{pool}@{self._suffix}" in names for pool in self._pools)

    def _keep_alive(self) -> None:
        while not self._stop.wait(2):
            for pool, process in list(self._processes.items()):
                if process.poll() is not None:
                    log.warning("The %s worker ended with status %s. Starting another.", pool, process.returncode)
                    process.communicate()
                    self._start(pool)


@contextmanager
def service_for(spec: Spec, settings: Settings) -> Iterator[tuple[str, str]]:
    """The URL and key of a service that exists for one job. It shares QUANTKILN_HOME, but takes no other job."""
    with tempfile.TemporaryDirectory(prefix="quantkiln-") as folder:
        broker = f"sqla+sqlite:///{folder}/broker.db"
        own = {
            "broker_url": SecretStr(broker),
            "build_triggers": False,  # It would plan them against this job's roots.
            "local_roots": _own_paths(spec),
            "trusted_models": [escape(name) for name in (spec.model, spec.wrapper_from) if name],
        }
        with closing(open_service(settings.model_copy(update=own))) as service, listen("127.0.0.1", 0) as listener:
            require_schema(service.db)
            with service.db.write() as session:
                key, secret = create_key(session, Role.WRITE, "quantkiln run")
            server = web_server(service)
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            variables = {"QUANTKILN_BROKER_URL": broker, "QUANTKILN_LOG_LEVEL": "warning"}
            try:
                thread.start()
                with LocalPools(service, stages_of(spec), [f"--only-key={key.id}"], variables):
                    yield url_of(listener), secret
            finally:
                server.should_exit = True
                thread.join()
                with service.db.write() as session:
                    revoke_key(session, key.id)


def _own_paths(spec: Spec) -> list[Path]:
    """The spec's paths, and what they link to: a snapshot in the Hub cache is a folder of links."""
    names = (spec.model, spec.wrapper_from, spec.calibration.dataset)
    paths = [Path(name) for name in names if name and Path(name).is_absolute() and "\0" not in name]
    return paths + [link for path in paths for depth in ("*", "*/*") for link in path.glob(depth) if link.is_symlink()]
