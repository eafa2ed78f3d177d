"""How long a call may go without a reply."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

SILENCE_SECONDS = 120.0
# Calls that begin this close together may reach the backend in either order.
OVERTAKING_SECONDS = 10.0


@dataclass(slots=True, eq=False)
class _Call:
    began: float
    last_byte: float = -math.inf
    last_byte_ahead: float = -math.inf  # the last byte of the calls ahead of it that have ended

    def note_bytes(self) -> None:
        self.last_byte = time.monotonic()

    def may_wait_for(self, other: "_Call") -> bool:
        return other.began <= self.began + OVERTAKING_SECONDS


class SilenceLimit:
    """Times out a call when neither it nor any call ahead of it has had a byte for too long.

    A backend may serve one call at a time, as Ollama does, and the others are then only waiting their turn.
    Later calls do not count, or a dead connection to a busy backend would never be given up.
    """

    def __init__(self) -> None:
        self._calls: set[_Call] = set()

    @property
    def idle(self) -> bool:
        return not self._calls

    @asynccontextmanager
    async def guard(self) -> AsyncIterator[Callable[[], None]]:
        """Raises `TimeoutError`. Call what it yields whenever bytes arrive."""
        async with asyncio.timeout(None) as timeout:
            self._calls.add(call := _Call(time.monotonic()))
            watch = asyncio.create_task(self._expire(call, timeout))
            try:
                yield call.note_bytes
            finally:
                watch.cancel()
                self._calls.remove(call)
                for other in self._calls:
                    if other.may_wait_for(call):
                        other.last_byte_ahead = max(other.last_byte_ahead, call.last_byte)

    async def _expire(self, call: _Call, timeout: asyncio.Timeout) -> None:
        while True:
            if (left := self._last_activity(call) + SILENCE_SECONDS - time.monotonic()) <= 0:
                return timeout.reschedule(0)
            await asyncio.sleep(left)

    def _last_activity(self, call: _Call) -> float:
        ahead = (other.last_byte for other in self._calls if call.may_wait_for(other))
        return max(call.began, call.last_byte_ahead, *ahead)
