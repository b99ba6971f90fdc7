"""Boot `vllm serve`, name whatever goes wrong with it, and always shut it down."""

import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from app.core.errors import QuantkilnError
from app.core.proof.vllm_log import explain_death, known_failure, last_line
from app.core.serving import ServeCommand, build_serve_command
from app.core.serving.builder import Adaptation
from app.core.spec.proof import Layout, Verify
from workers.steps.context import StepContext
from workers.steps.verify.adapt import HOST, Concessions, adapt
from workers.steps.verify.process import VllmProcess

_POLL_SECONDS = 0.5
_CHECK_SECONDS = 5
_REPORT_EVERY_SECONDS = 30
_HANG_HINT = (
    "On several GPUs without peer-to-peer links, set serve.peer_to_peer to false. If it is only slow, raise {}."
)


@dataclass
class Server:
    program: list[str]
    model: Path
    layout: Layout
    adaptation: Adaptation
    command: ServeCommand
    process: VllmProcess
    http: httpx.Client
    base_url: str
    api_key: str
    stall_seconds: int
    startup_seconds: float = 0

    @property
    def version(self) -> str:
        return str(self.http.get("/version").raise_for_status().json()["version"])

    def hung(self) -> QuantkilnError:
        lines = self.process.lines
        return known_failure(lines) or QuantkilnError(
            "vllm_hung",
            f"vLLM answered nothing for {self.stall_seconds} s. Its last line: {last_line(lines)}",
            _HANG_HINT.format("verify.stall_timeout_seconds"),
        )

    def is_dead(self) -> bool:
        try:
            return self.http.get("/health", timeout=_CHECK_SECONDS).status_code != httpx.codes.OK
        except httpx.TimeoutException:
            return False
        except httpx.HTTPError:
            return True

    def death(self) -> QuantkilnError:
        exit_code = self.process.wait(_CHECK_SECONDS)
        self.process.stop()  # Its last lines are the ones that matter.
        return explain_death(self.process.lines, exit_code or None)


@contextmanager
def serving(context: StepContext, model: Path, layout: Layout, concessions: Concessions) -> Iterator[Server]:
    request, deadlines = context.request, context.spec.verify or Verify()
    assert request.vllm is not None
    port, api_key = _free_port(), secrets.token_urlsafe()
    adaptation = adapt(request, layout, port, concessions)
    command = build_serve_command(context.spec, context.plan, str(model), adaptation)
    print(command.render(), flush=True)
    base_url = f"http://{HOST}:{port}"
    headers = {"Authorization": f"Bearer {api_key}"}
    stall_seconds = deadlines.stall_timeout_seconds
    # No connection is kept: one that the server closes while idle would look like a crash.
    limits = httpx.Limits(max_keepalive_connections=0)
    with httpx.Client(
        base_url=base_url, headers=headers, timeout=stall_seconds, limits=limits, trust_env=False
    ) as http:
        variables = command.environment | {"VLLM_API_KEY": api_key}
        process = VllmProcess([*request.vllm, *command.arguments], variables, context.folder)
        server = Server(
            request.vllm, model, layout, adaptation, command, process, http, base_url, api_key, stall_seconds
        )
        try:
            _await_start(context, server, deadlines.startup_timeout_seconds)
            with _blaming(server):
                yield server
        finally:
            process.stop()


@contextmanager
def _blaming(server: Server) -> Iterator[None]:
    """When the server has died, that is the cause of whatever error its client ran into."""
    try:
        yield
    except httpx.TimeoutException as error:
        raise server.hung() from error
    except Exception as error:
        if server.is_dead():
            raise server.death() from error
        if isinstance(error, httpx.HTTPError):
            message = f"A request to vLLM failed: {error}"
            raise QuantkilnError("vllm_request_failed", message, "The job's log has all of vLLM's output.") from error
        raise


def _await_start(context: StepContext, server: Server, seconds: int) -> None:
    began = reported = time.monotonic()
    while not _is_ready(server):
        now = time.monotonic()
        if (exit_code := server.process.wait(_POLL_SECONDS)) is not None:
            server.process.stop()
            raise explain_death(server.process.lines, exit_code)
        if now - began > seconds:
            lines = server.process.lines
            raise known_failure(lines) or QuantkilnError(
                "vllm_start_timeout",
                f"vLLM did not start within {seconds} s. Its last line: {last_line(lines)}",
                _HANG_HINT.format("verify.startup_timeout_seconds"),
            )
        if now - reported > _REPORT_EVERY_SECONDS:
            reported = now
            context.progress(f"Starting vLLM ({now - began:.0f} s)")
    server.startup_seconds = round(time.monotonic() - began, 1)


def _is_ready(server: Server) -> bool:
    # This route needs the key, so another job's server on the same port cannot pass for ours.
    try:
        return server.http.get("/v1/models", timeout=_CHECK_SECONDS).status_code == httpx.codes.OK
    except httpx.HTTPError:
        return False


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])
