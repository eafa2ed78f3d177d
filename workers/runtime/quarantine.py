"""Where a request that was in hand at two deaths waits, untouched, until it can run with nothing else."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from busload.wire.lanes import LANES
from busload.workers.runtime.request import Request

# While the worker's other requests run out, it still takes more urgent ones for this long.
_URGENT_FIRST_SECONDS = 30.0


class Quarantine:
    """It covers all of a worker's models and their loads, since any of those could kill the process."""

    def __init__(self) -> None:
        self._waiting: list[Request] = []
        self._running: Request | None = None
        self._since = 0.0  # when the first began to wait for its own run
        self._loads = 0
        self._changed = threading.Condition()

    def add(self, request: Request, now: float) -> None:
        with self._changed:
            if not self._waiting:
                self._since = now
            self._waiting.append(request)

    def drop(self, request: Request, now: float) -> None:
        with self._changed:
            if request is self._running:
                self._running, self._since = None, now
            else:
                self._waiting.remove(request)
            self._changed.notify_all()

    def open_lanes(self, now: float) -> int:
        """How many of the first lanes the worker may claim from."""
        if self._running:
            return 0
        if self._loads or not self._waiting:
            return len(LANES)
        return self._waiting[0].claim.lane if now < self._since + _URGENT_FIRST_SECONDS else 0

    def next_to_run(self, in_hand: int) -> Request | None:
        """The first, once the worker has no request in hand but these, and loads no model."""
        return self._waiting[0] if 0 < len(self._waiting) == in_hand and not self._loads else None

    def note_running(self) -> None:
        with self._changed:
            self._running = self._waiting.pop(0)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """From any thread. It first waits for the suspects that are here."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._waiting or self._running))
            self._loads += 1
        try:
            yield
        finally:
            with self._changed:
                self._loads -= 1
