"""What stands between the drain loop and an engine."""

import itertools
import math
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from busload.workers.runtime.device import Seat
from busload.workers.runtime.observer import Observer
from busload.workers.runtime.request import Request


class Runner(ABC):
    """Feeds claimed requests to an engine. `work` runs on the engine's threads, the rest on the drain's."""

    def __init__(self, observer: Observer, wake: Callable[[], None], seat: Seat) -> None:
        self.due = math.inf  # when `collect` may have something, though the drain loop is not woken
        self._observer, self._seat = observer, seat
        self._wake_drain = wake
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._calls_began: dict[int, float] = {}
        self._call_ids = map(f"{secrets.token_hex(4)}-{{}}".format, itertools.count(1))

    @abstractmethod
    def room(self) -> list[int]:
        """How many items are worth claiming from each lane."""

    @abstractmethod
    def saturated_tenants(self, lane: int) -> set[str]:
        """The tenants that have enough in hand in a lane, so that any further claim should be for others."""

    @abstractmethod
    def add(self, requests: Sequence[Request]) -> None: ...

    @abstractmethod
    def drop(self, request: Request) -> None:
        """Spend no more model time on a request."""

    @abstractmethod
    def collect(self) -> list[Request]:
        """The requests that have finished, were postponed or have new events, since the last call."""

    @abstractmethod
    def work(self) -> None:
        """Call the engine until closed. Raises if the engine is broken."""

    def note_round_trip(self, seconds: float) -> None:  # noqa: B027
        """How long a claim took. The further away Redis is, the more is worth holding."""

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def oldest_call(self) -> float | None:
        """When the longest-running model call began, if there is one."""
        return min(list(self._calls_began.values()), default=None)

    @contextmanager
    def _timed(self) -> Iterator[float]:
        began = self._calls_began[threading.get_ident()] = time.monotonic()
        try:
            yield began
        finally:
            del self._calls_began[threading.get_ident()]
