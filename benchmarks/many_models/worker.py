"""A real worker, which follows least recently used for as long as the file in its argument exists."""

import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.many_models.lru import LeastRecentlyUsed
from busload.batching.placement import Candidate, Move, Placement, Room
from busload.settings import WorkerSettings
from busload.workers.worker import serve


class Either(Placement):
    def __init__(self, room: Room) -> None:
        super().__init__(room)
        self._lru = LeastRecentlyUsed(room)

    def next_move(self, candidates: Sequence[Candidate], now: float) -> Move:
        policy = self._lru if Path(sys.argv[1]).exists() else super()
        return policy.next_move(candidates, now)


if __name__ == "__main__":
    sys.exit(serve(WorkerSettings.read(), placement=Either))
