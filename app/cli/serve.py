"""The commands that run the service: all of it at once, or a part at a time."""

import logging
import os
import sys
from contextlib import suppress
from typing import Annotated

import typer

from app.cli.output import stderr
from app.core.hardware import Stage
from app.core.processes import WORKER_MODULE, interrupt_on_sigterm, module_command, with_import_path

Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]

DEFAULT_PORT = 8400  # Not 8000, which is vLLM's.


def up(port: Port = DEFAULT_PORT) -> None:
    """Run the API, the dashboard and both worker pools, on loopback."""
    from app.cli.embedded import LocalPools
    from app.cli.web import listen, url_of, web_server
    from app.db.schema import migrate as migrate_schema
    from app.services.context import open_service
    from app.services.keys import list_keys
    from app.services.logs import configure_logging
    from app.settings import load_settings

    settings = load_settings()
    configure_logging(settings)
    service = open_service(settings)
    migrate_schema(service.db)
    interrupt_on_sigterm()
    with suppress(KeyboardInterrupt), listen("127.0.0.1", port) as listener, LocalPools(service):
        with service.db.read() as session:
            has_key = any(key.revoked_at is None for key in list_keys(session))
        _announce(f"Quantkiln is up at {url_of(listener)}, with its state in {settings.home}", settings.log_format)
        _announce(f"The dashboard is at {url_of(listener)}/dashboard/ and takes a key.", settings.log_format)
        offer = "For another key, run" if has_key else "There is no key yet. Make one with"
        _announce(f"{offer}: quantkiln keys create --role admin", settings.log_format)
        web_server(service).run([listener])


def api(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1", port: Port = DEFAULT_PORT
) -> None:
    """Run the API, the dashboard and housekeeping, without workers."""
    from app.cli.web import listen, url_of, web_server
    from app.db.schema import require_schema
    from app.services.context import open_service
    from app.services.logs import configure_logging
    from app.settings import load_settings

    settings = load_settings()
    configure_logging(settings)
    service = open_service(settings)
    require_schema(service.db)
    interrupt_on_sigterm()
    with suppress(KeyboardInterrupt), listen(host, port) as listener:
        _announce(f"Quantkiln's API is up at {url_of(listener)}", settings.log_format)
        web_server(service).run([listener])


def worker(
    pool: Annotated[Stage, typer.Option(help="The stage that it runs.")],
    name: Annotated[str | None, typer.Option(help="Shown in jobs and in /v1/workers.")] = None,
) -> None:
    """Run one worker, which takes one stage at a time. SIGTERM hands its work back."""
    command = module_command(WORKER_MODULE, f"--pool={pool}", *([f"--name={name}"] if name else []))
    os.execve(sys.executable, command, with_import_path(os.environ))


def migrate() -> None:
    """Bring the database to this version's schema."""
    from app.db.schema import migrate as migrate_schema
    from app.services.context import open_database
    from app.settings import load_settings

    migrate_schema(open_database(load_settings()))
    stderr.print("The database is up to date.")


def _announce(message: str, log_format: str) -> None:
    if log_format == "json":
        logging.getLogger(__name__).info(message)
    else:
        stderr.print(message, soft_wrap=True)
