"""Where a request that was in hand at two deaths waits, untouched, until it can run with nothing else."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from busload.wire.lanes import LANES
from busload.workers.runtime.request import Request

# While the worker's other requests run out, it still takes more urgent ones for this long.
_URGENT_FIRST_SECONDS = 30.0


class Quarantine:
    """It covers all of a worker's models, since any of their requests could kill the process."""

    def __init__(self) -> None:
        self._waiting: list[Request] = []
        self._chosen: Request | None = None  # the first of those, or the one that runs
        self._is_running = False
        self._since = 0.0  # when the first began to wait for its own run
        self._sole_risk = threading.Lock()  # held for the chosen one, or for a load

    def add(self, request: Request, now: float) -> None:
        if not self._waiting:
            self._since = now
        self._waiting.append(request)

    def drop(self, request: Request, now: float) -> None:
        if request in self._waiting:
            self._waiting.remove(request)
        if request is self._chosen:
            self._chosen, self._is_running, self._since = None, False, now
            self._sole_risk.release()

    def open_lanes(self, now: float) -> int:
        """How many of the first lanes the worker may claim from."""
        if self._chosen:
            return 0
        if not self._waiting:
            return len(LANES)
        return self._waiting[0].claim.lane if now < self._since + _URGENT_FIRST_SECONDS else 0

    def next_to_run(self, in_hand: int) -> Request | None:
        """The first, once the worker has no request in hand but these, and loads no model."""
        if not self._chosen and 0 < len(self._waiting) == in_hand and self._sole_risk.acquire(blocking=False):
            self._chosen = self._waiting[0]
        return None if self._is_running else self._chosen

    def note_running(self) -> None:
        self._is_running = True
        del self._waiting[0]

    @contextmanager
    def loading(self) -> Iterator[None]:
        """From any thread. A load can kill the process too, so none runs beside a suspect."""
        with self._sole_risk:
            yield
