"""How many workers some queues call for. Pure arithmetic on what was measured."""

import math
from dataclasses import dataclass

# The rest is room for bursts, and for the time that a new worker takes to load.
TARGET_LOAD = 0.8
CLEAR_BACKLOG_SECONDS = 60


@dataclass(frozen=True)
class Demand:
    waiting: int = 0  # requests that no worker holds
    waiting_items: float = 0.0
    in_hand: int = 0  # requests that workers hold
    arrival_rate: float = 0.0  # items a second
    service_rate: float | None = None  # items a second from one worker whose batches are full
    load: float = 0.0  # how many such workers the recent model calls would have kept busy
    reloading: float = 0.0  # how many workers were busy loading the model again, on average

    @property
    def is_idle(self) -> bool:
        """There is no work, and none has just come."""
        return not (self.waiting or self.in_hand or self.arrival_rate)


def workers_wanted(*demands: Demand) -> int:
    """For models that share their workers: enough to keep up and to clear the backlog."""
    needs = [_need(demand) for demand in demands if not demand.is_idle]
    return max(1, math.ceil(sum(needs))) if needs else 0


def _need(demand: Demand) -> float:
    # `load` stands for the work in hand: long generations count before any of them has finished.
    to_keep_up, to_catch_up = demand.load, 0.0
    if demand.service_rate:
        to_keep_up = max(to_keep_up, demand.arrival_rate / demand.service_rate)
        to_catch_up = demand.waiting_items / demand.service_rate / CLEAR_BACKLOG_SECONDS
    # One request never spans workers, however large it is.
    return (to_keep_up + demand.reloading) / TARGET_LOAD + min(to_catch_up, demand.waiting)
