"""A model while it is loaded: its queues, the requests that came from them, and its runner."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from busload.batching.turns import Bid
from busload.store.leases import Lease
from busload.wire.lanes import LANES
from busload.wire.models import ModelInfo
from busload.workers.engines.protocol import Engine, RemoteEngine
from busload.workers.runtime.device import Device, Seat
from busload.workers.runtime.feeds import Feeds
from busload.workers.runtime.intake import Intake
from busload.workers.runtime.lane_threads import LaneThreads
from busload.workers.runtime.observer import Observer
from busload.workers.runtime.preparer import Preparer
from busload.workers.runtime.progress import Progress
from busload.workers.runtime.request import Request
from busload.workers.runtime.runners.base import Runner

_LONG_CALL_SECONDS = 5.0


@dataclass(frozen=True)
class Shared:
    """What all of a worker's models use."""

    lease: Lease  # the drain thread's
    progress: Progress
    wake: threading.Event = field(default_factory=threading.Event)  # the drain thread
    preparing: LaneThreads = field(default_factory=LaneThreads)
    encoding: LaneThreads = field(default_factory=LaneThreads)


class LoadedModel:
    """It belongs to the drain thread from `Drain.add` until `released`. Any thread may read it."""

    def __init__(
        self,
        models: Mapping[str, ModelInfo],
        engine: Engine,
        make_runner: Callable[[Seat], Runner],
        device: Device,
        observer: Observer,
        shared: Shared,
    ) -> None:
        """`models` are by adapter, with "" for the model itself."""
        self.models, self.queue, self.observer = models, models[""].queue, observer
        self.held: dict[str, Request] = {}
        self.seat = Seat(device, self.queue, self._bid)
        self.runner = make_runner(self.seat)
        intake = Intake(engine, shared.lease.local_time)
        self.preparer = Preparer(intake.prepare, shared.progress, shared.preparing, shared.wake.set)
        self.feeds = Feeds(models, shared.lease, self._saturated_tenants)
        self.remote = engine if isinstance(engine, RemoteEngine) else None
        self.leaving_since: float | None = None
        self.is_broken = False  # its engine answers no more
        self.blames_requests = False  # for that, so that it counts as a death
        self.released = threading.Event()  # the drain thread has done with it
        self._wake_drain = shared.wake.set

    @property
    def is_leaving(self) -> bool:
        return self.leaving_since is not None

    @property
    def outage(self) -> str | None:
        return self.remote.outage if self.remote else None

    def leave(self) -> None:
        """Claim no more, hand back what can go on later, and finish the rest."""
        self.leaving_since = self.leaving_since or time.monotonic()
        self._wake_drain()

    def break_down(self, *, blame: bool) -> None:
        """Hand back all that is not done."""
        self.blames_requests, self.is_broken = blame, True
        self.leave()

    def release(self) -> None:
        self.runner.close()
        self.released.set()

    def to_hand_back(self) -> list[Request]:
        """As it leaves. What would lose work stays, so that no run of evictions can starve a request."""
        now = time.monotonic()
        may_be_hung = now - (self.runner.oldest_call() or now) > _LONG_CALL_SECONDS  # over one of them

        def loses_nothing(request: Request) -> bool:
            if request.spent.started is None:
                return not request.was_slow
            goes_on_from_its_tokens = request.spent.first_token is not None and not self.remote
            return goes_on_from_its_tokens and not may_be_hung

        unfinished = (each for each in self.held.values() if not (each.phase == "prepared" and each.done))
        return [request for request in unfinished if self.is_broken or loses_nothing(request)]

    def _saturated_tenants(self, lane: int) -> set[str]:
        return self.runner.saturated_tenants(lane) | self.preparer.tenants(lane)

    def _bid(self) -> Bid:
        claims = [
            each.claim for each in list(self.held.values()) if each.phase == "prepared" and not each.done
        ]
        lane = min((claim.lane for claim in claims), default=LANES[-1])
        return Bid(lane, {claim.tenant: claim.weight for claim in claims if claim.lane == lane})
