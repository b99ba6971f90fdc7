"""Whether the outside systems answer."""

import logging
from collections.abc import Callable

from sqlalchemy import select

from app.db.models import Worker
from app.services.context import Service

log = logging.getLogger(__name__)


def check_parts(service: Service) -> dict[str, bool]:
    def check_database() -> None:
        with service.db.read() as session:
            session.execute(select(Worker.id).limit(1))

    checks = {"database": check_database, "broker": service.broker.check, "storage": service.store.check}
    return {name: _passes(name, check) for name, check in checks.items()}


def _passes(name: str, check: Callable[[], None]) -> bool:
    try:
        check()
    except Exception as error:
        log.warning("The %s is not ready: %s", name, error)
        return False
    return True
