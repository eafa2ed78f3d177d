"""Least recently used: misses are loaded in the order in which they arrived, one at a time."""

from collections.abc import Sequence

from busload.batching.placement import Candidate, Move, Room


class LeastRecentlyUsed:
    def __init__(self, room: Room) -> None:
        self._room = room

    def next_move(self, candidates: Sequence[Candidate], now: float) -> Move:
        misses = [model for model in candidates if model.state == "unloaded" and model.waiting]
        if not misses or any(model.state in ("loading", "unloading") for model in candidates):
            return Move()
        first = max(misses, key=lambda model: max(lane.oldest for lane in model.waiting.values()))
        loaded = [model for model in candidates if model.state == "loaded"]
        if self._room.holds([*loaded, first]):
            return Move(first.name)
        victim = max(loaded, key=lambda model: model.idle_seconds(now))
        # The requests that have reached a model are answered before it goes.
        return Move() if victim.in_hand or victim.waiting else Move(first.name, [victim.name])
