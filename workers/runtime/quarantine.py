"""Where a request that was in hand at two deaths waits, untouched, until it can run with nothing else."""

from busload.wire.lanes import LANES
from busload.workers.runtime.request import Request

# While the worker's other requests run out, it still takes more urgent ones for this long.
_URGENT_FIRST_SECONDS = 30.0


class Quarantine:
    def __init__(self) -> None:
        self._waiting: list[Request] = []
        self._running: Request | None = None
        self._since = 0.0  # when the first began to wait for its own run

    def add(self, request: Request, now: float) -> None:
        if not self._waiting:
            self._since = now
        self._waiting.append(request)

    def drop(self, request: Request, now: float) -> None:
        if request is self._running:
            self._running, self._since = None, now
        else:
            self._waiting.remove(request)

    def open_lanes(self, now: float) -> int:
        """How many of the first lanes the worker may claim from."""
        if self._running:
            return 0
        if not self._waiting:
            return len(LANES)
        return self._waiting[0].claim.lane if now < self._since + _URGENT_FIRST_SECONDS else 0

    def next_to_run(self, in_hand: int) -> Request | None:
        """The first, once the worker has no request in hand but these."""
        return self._waiting[0] if self._waiting and in_hand == len(self._waiting) else None

    def note_running(self) -> None:
        self._running = self._waiting.pop(0)
