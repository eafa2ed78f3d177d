"""Threads for the work that is too slow for the drain loop. Each lane has its own, which all models share."""

from collections.abc import Callable
from queue import SimpleQueue

from busload.store.leases import Lease
from busload.wire.lanes import LANES

Job = Callable[[Lease], None]


class LaneThreads:
    def __init__(self) -> None:
        self._jobs = [SimpleQueue[Job]() for _ in LANES]

    def put(self, lane: int, job: Job) -> None:
        self._jobs[lane].put(job)

    def work(self, lane: int, lease: Lease, wake_drain: Callable[[], None]) -> None:
        """`lease` is this thread's own, so that a long transfer keeps no other call waiting."""
        while True:
            self._jobs[lane].get()(lease)
            wake_drain()
