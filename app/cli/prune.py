"""`quantkiln prune`."""

from contextlib import closing
from typing import Annotated

import typer

from app.cli.output import AsJson, errors_as_json, print_json, stdout
from app.core.text import format_bytes


def prune(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would go, and delete nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Apply the retention settings to artifacts and to this machine's Hub cache now. The service also does."""
    from app.db.schema import require_schema
    from app.services.context import open_service
    from app.services.garbage import collect_garbage
    from app.services.model_cache import hub_cache, prune_models
    from app.services.retention import expire_artifacts
    from app.settings import load_settings

    with errors_as_json(as_json), closing(open_service(settings := load_settings())) as service:
        require_schema(service.db)
        gone = {
            "artifacts": expire_artifacts(service, dry_run=dry_run),
            "models": prune_models(hub_cache(), settings.keep_models_days, settings.max_models_bytes, dry_run=dry_run),
        }
        while not dry_run and collect_garbage(service):
            pass
    if as_json:
        listed = {kind: [{"id": name, "size": size} for name, size in sizes.items()] for kind, sizes in gone.items()}
        print_json({"dry_run": dry_run, **listed})
        return
    verb = "Would delete" if dry_run else "Deleted"
    lines = [f"{verb} {name} ({format_bytes(size)})" for sizes in gone.values() for name, size in sizes.items()]
    stdout.print("\n".join(lines) or "Nothing is past its retention.", soft_wrap=True)
