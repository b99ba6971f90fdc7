"""The outside systems, opened once a process."""

from dataclasses import dataclass

from app.broker import Broker
from app.core.errors import QuantkilnError
from app.db.engine import Database
from app.services.rates import RateLimits
from app.settings import Settings
from app.storage import Store, open_store


@dataclass(frozen=True)
class Service:
    settings: Settings
    db: Database
    store: Store
    broker: Broker
    rates: RateLimits

    def close(self) -> None:
        self.broker.close()
        self.db.engine.dispose()


def open_database(settings: Settings) -> Database:
    try:
        settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        message = f"{settings.home} cannot be created: {error.strerror}."
        raise QuantkilnError("invalid_setting", message, "Set QUANTKILN_HOME to a writable folder.") from None
    return Database(settings.database, stall_seconds=settings.lease_seconds)


def open_service(settings: Settings) -> Service:
    systems = open_database(settings), open_store(settings.storage), Broker(settings.broker)
    return Service(settings, *systems, RateLimits(settings))
