"""Rate limits: token buckets in this process, one for each caller's reads and one for its writes."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable

from app.core.errors import QuantkilnError
from app.settings import Settings

MOST_BUCKETS = 10_000


class RateLimitedError(QuantkilnError):
    def __init__(self, kind: str, per_minute: int, seconds: int) -> None:
        message = f"That is more than the limit of {per_minute:,} {kind} a minute."
        hint = f"Try again in {seconds} s. The operator sets the limit with QUANTKILN_{kind.upper()}_PER_MINUTE."
        super().__init__("rate_limited", message, hint)
        self.headers = {"Retry-After": str(seconds)}


class RateLimits:
    """A bucket holds one minute's worth, and fills evenly."""

    def __init__(self, settings: Settings, clock: Callable[[], float] = time.monotonic) -> None:
        self._limits = {"reads": settings.reads_per_minute, "writes": settings.writes_per_minute}
        self._clock = clock
        self._levels: OrderedDict[tuple[str, str], tuple[float, float]] = OrderedDict()
        self._lock = threading.Lock()

    def admit(self, caller: str, method: str) -> None:
        kind = "reads" if method in ("GET", "HEAD") else "writes"
        if not (per_minute := self._limits[kind]):
            return
        with self._lock:
            now = self._clock()
            level, then = self._levels.pop((caller, kind), (per_minute, now))
            level = min(per_minute, level + (now - then) * per_minute / 60)
            self._levels[caller, kind] = (level - 1 if level >= 1 else level, now)
            if len(self._levels) > MOST_BUCKETS:
                self._levels.popitem(last=False)
        if level < 1:
            raise RateLimitedError(kind, per_minute, math.ceil((1 - level) * 60 / per_minute))
