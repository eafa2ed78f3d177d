"""Lets one model at a time run on the device. `batching.turns` says which."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from busload.batching.turns import Bid, Turns


class Device:
    def __init__(self, lower_lane_share: float) -> None:
        self._turns = Turns(lower_lane_share)
        self._changed = threading.Condition(threading.Lock())
        self._bidders: dict[str, Callable[[], Bid]] = {}  # those that have work, the holder among them
        self._holder: str | None = None
        self._bids: dict[str, Bid] = {}  # at the start of this turn, if it was contested
        self._began = 0.0

    def take(self, name: str, bid: Callable[[], Bid]) -> None:
        """Wait for a turn. It lasts until the next `take` or `leave`, so a model can win several in a row."""
        with self._changed:
            self._bidders[name] = bid
            if self._holder in (None, name):
                self._next_turn()
            while self._holder != name:
                self._changed.wait()

    def leave(self, name: str) -> None:
        """The model has nothing to run."""
        with self._changed:
            if self._bidders.pop(name, None):
                self._next_turn()

    def forget(self, name: str) -> None:
        self.leave(name)
        with self._changed:
            self._turns.forget(name)

    def _next_turn(self) -> None:
        now = time.monotonic()
        if self._holder in self._bids:
            self._turns.charge(self._holder, self._bids[self._holder], now - self._began, self._bids)
        if len(self._bidders) > 1:
            self._bids = {name: bid() for name, bid in self._bidders.items()}
            self._holder = self._turns.choose(self._bids)
        else:
            self._bids, self._holder = {}, next(iter(self._bidders), None)
        self._began = now
        self._changed.notify_all()


@dataclass(frozen=True)
class Seat:
    """One model's place at a device."""

    device: Device
    name: str
    bid: Callable[[], Bid]

    def take(self) -> None:
        self.device.take(self.name, self.bid)

    def leave(self) -> None:
        self.device.leave(self.name)
