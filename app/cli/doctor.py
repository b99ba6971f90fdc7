"""`quantkiln doctor`."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import closing
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from app.cli.output import AsJson, print_json, stdout
from app.core.checks import Caution, Check, run_check
from app.core.errors import QuantkilnError
from app.core.processes import WORKER_MODULE, module_command, with_import_path
from app.core.redaction import redact

if TYPE_CHECKING:
    from app.settings import Settings

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red"}


class Part(StrEnum):
    CLIENT = "client"
    API = "api"
    QUANTIZE = "quantize"
    VERIFY = "verify"


def doctor(
    part: Annotated[
        list[Part] | None,
        typer.Option(help="What this machine runs. Default: `client` with QUANTKILN_URL, and else all the others."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the settings, the outside systems and this machine, and say how to mend them. Exits 1 on a failure."""
    checks = []
    for check in _redacted_checks(part):
        checks.append(check)
        if not as_json:
            line = Text.assemble((f"{check.status:8}", _STYLES[check.status]), f"{check.name:18}", check.message)
            stdout.print(line, *([f"{'':26}{check.hint}"] if check.hint else []), sep="\n", soft_wrap=True)
    passed = all(check.status != "failed" for check in checks)
    if as_json:
        print_json({"passed": passed, "checks": [check.model_dump() for check in checks]})
    raise typer.Exit(0 if passed else 1)


def _redacted_checks(parts: list[Part] | None) -> Iterator[Check]:
    from app.services.secrets import known_secrets
    from app.settings import load_settings

    try:
        settings = load_settings()
    except QuantkilnError as error:
        yield Check(name="settings", status="failed", message=error.problem.message, hint=error.problem.hint)
        return
    usual = [Part.CLIENT] if settings.url else [Part.API, Part.QUANTIZE, Part.VERIFY]
    for check in _checks(settings, parts or usual):
        yield check.model_copy(update={"message": redact(check.message, known_secrets(settings))})


def _checks(settings: "Settings", parts: list[Part]) -> Iterator[Check]:
    from app.services.doctor import check_service, check_variables

    yield run_check("settings", check_variables)
    if Part.CLIENT in parts:
        yield run_check("server", lambda: _server(settings))
    if set(parts) - {Part.CLIENT}:
        yield from check_service(settings, is_api=Part.API in parts)
    if pools := [part.value for part in parts if part in (Part.QUANTIZE, Part.VERIFY)]:
        command = module_command(f"{WORKER_MODULE}.doctor", *pools)
        result = subprocess.run(command, capture_output=True, text=True, env=with_import_path(os.environ))
        yield from map(Check.model_validate_json, result.stdout.splitlines())
        if result.returncode:
            reason = result.stderr.strip().rpartition("\n")[2]
            yield Check(name="worker", status="failed", message=reason, hint="Install Quantkiln again.")


def _server(settings: "Settings") -> str:
    from app.cli.client import Client

    with closing(Client.from_settings(settings)) as client:
        version = client.call("GET", "/readyz")["version"]
        pools = {worker["pool"] for worker in client.call("GET", "/v1/workers")["data"]}
    message = f"{settings.url} runs Quantkiln {version} and accepts the key."
    if empty := [pool for pool in (Part.QUANTIZE, Part.VERIFY) if pool not in pools]:
        raise Caution(f"{message} It has no {' or '.join(empty)} worker.", "Jobs wait until one is started.")
    return message
