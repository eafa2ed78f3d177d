"""Says in the log when Redis stops serving a process, and when it serves it again."""

import logging
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from busload.errors import BusloadError, Overloaded
from busload.store import scripts

if TYPE_CHECKING:
    from busload.store.connection.blocking import Connection

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
# A Redis at its limit is full one moment and has room the next.
_FULL_DEBOUNCE_SECONDS = 3.0


class OutageLog:
    """Warns when one kind of trouble begins, and says so once it has been gone for `debounce` seconds."""

    def __init__(self, recovery: str, debounce: float = 0.0) -> None:
        self._recovery, self._debounce = recovery, debounce
        self._last_seen: float | None = None

    @classmethod
    def of_memory(cls) -> "OutageLog":
        return cls("Redis has room again", _FULL_DEBOUNCE_SECONDS)

    def note_failure(self, message: str) -> None:
        if self._last_seen is None:
            log.warning("%s", message)
        self._last_seen = time.monotonic()

    def note_success(self) -> None:
        if self._last_seen is not None and time.monotonic() - self._last_seen >= self._debounce:
            log.info("%s", self._recovery)
            self._last_seen = None


class MemoryWatch:
    """Follows Redis's memory limit, and whether it is full. A worker's own scripts run regardless."""

    def __init__(self, connection: "Connection") -> None:
        self.limit = 0  # none, or not known
        self._connection = connection
        self._outage = OutageLog.of_memory()
        self._next = 0.0

    def check(self) -> None:
        if (now := time.monotonic()) < self._next:
            return
        self._next = now + _POLL_SECONDS
        with suppress(BusloadError):  # the drain loop reports any other trouble
            self.limit = int(self._connection.info().get("maxmemory", 0))
            try:
                self._connection.run(scripts.HAS_ROOM, [])
                self._outage.note_success()
            except Overloaded as error:
                self._outage.note_failure(error.message)
