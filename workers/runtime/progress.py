"""Whether a worker's calls to Redis get through, and how long it may go on when they do not."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from busload.errors import BusloadError, Overloaded, RedisUnavailable
from busload.store.connection.replicas import TooFewReplicas

log = logging.getLogger(__name__)

Duty = Literal[
    "settle or claim",
    "fetch a large request",
    "store a large result",
    "renew its lease",
    "run the timers",
    "send callbacks",
]

# One failure on each side of a pause, such as that of a suspended machine, is no stall.
_FEWEST_ATTEMPTS = 4


@dataclass(slots=True)
class _Failure:
    """A duty's unbroken run of failed attempts."""

    error: str
    since: float
    last: float
    attempts: int = 0


class Progress:
    """Tells an outage, which a worker waits out, from a stall: a duty keeps failing while Redis answers.

    The renewal of the lease is the witness. It is small and frequent, so if it finds Redis unavailable, that
    is an outage.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._lock = threading.Lock()
        self._failures: dict[Duty, _Failure] = {}
        self._outage = False

    @contextmanager
    def attempt(self, duty: Duty) -> Iterator[None]:
        """Note how an attempt went. An error from Redis ends here, and the caller tries again later."""
        try:
            yield
        except BusloadError as error:
            self._failed(duty, error)
        else:
            if duty in self._failures:
                self._recovered(duty)

    def failing(self, duty: Duty) -> bool:
        return duty in self._failures

    def trouble(self) -> str | None:
        """Why the worker is not ready, if a duty's last attempt failed."""
        with self._lock:
            if self._outage:
                return "Redis is unreachable"
            return next((f"it cannot {duty}" for duty in self._failures), None)

    def stall(self) -> str | None:
        """Why the worker should exit, if it should."""
        with self._lock:
            for duty, failure in self._failures.items():
                if failure.last - failure.since > self._patience and failure.attempts >= _FEWEST_ATTEMPTS:
                    return f"the worker has been unable to {duty} for {self._patience:g} s: {failure.error}"
        return None

    def _failed(self, duty: Duty, error: BusloadError) -> None:
        now = time.monotonic()
        with self._lock:
            if not self._failures:
                log.warning("%s; the worker keeps its requests, and tries again", error)
            failure = self._failures.setdefault(duty, _Failure("", now, now))
            failure.error, failure.last = error.message, now
            failure.attempts += 1
            if duty == "renew its lease":
                self._outage = isinstance(error, RedisUnavailable)
            # No restart of this worker would make room in a full Redis, or bring a replica back.
            if self._outage or isinstance(error, Overloaded | TooFewReplicas):
                for failure in self._failures.values():
                    failure.since = now

    def _recovered(self, duty: Duty) -> None:
        with self._lock:
            self._failures.pop(duty, None)  # several threads may share a duty
            if duty == "renew its lease":
                self._outage = False
            if not self._failures:
                log.info("Redis is back")
