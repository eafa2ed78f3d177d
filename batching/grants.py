"""How much of a worker's memory a generating model gets, for its weights and its KV cache together."""

from collections.abc import Sequence
from dataclasses import dataclass

from busload.batching.placement import Room

# KV caches, as parts of their model's weights.
_USUAL_CACHE = 1 / 2
_SMALL_CACHE = 1 / 8
# Other models hold more than their weights. If a cache took that room, they would evict each other for ever.
_ESTIMATE_MARGIN = 1 / 4  # of their weights
_WORKING_MARGIN = 1 / 10  # of what is left


@dataclass(frozen=True)
class Footprint:
    weights: int  # bytes
    generates: bool = False  # it has a KV cache
    keep: bool = False

    @property
    def usual(self) -> float:
        return self.weights * (1 + _USUAL_CACHE * self.generates)


def grant(model: Footprint, others: Sequence[Footprint], room: Room) -> int:
    """If all that may be loaded together fit, the generators split the rest. `room.memory` is finite."""
    beside = int(min(len(others), room.models - 1))
    largest = sorted((other.weights for other in others), reverse=True)[:beside]
    generators = 1 + min(beside, sum(other.generates for other in others))
    rest = room.memory - model.weights - sum(largest) * (1 + _ESTIMATE_MARGIN)
    cache = rest * (1 - _WORKING_MARGIN if beside else 1) / generators
    if cache < model.weights * _SMALL_CACHE:
        # Models will take turns, so leave room for those that are kept. One of those leaves it for any other.
        reserved = sum(other.usual for other in others if other.keep)
        if model.keep:
            reserved += max((other.usual for other in others if not other.keep), default=0)
        spare = room.memory - reserved - model.weights
        cache = max(model.weights * _SMALL_CACHE, min(model.weights * _USUAL_CACHE, spare))
    return int(min(room.memory, model.weights + cache))
