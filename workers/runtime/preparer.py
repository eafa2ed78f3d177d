"""Where and when claimed requests are fetched and tokenised, so that a large one holds up no other."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from busload.store.claims import Claim, Fetched
from busload.store.leases import Lease
from busload.wire.lanes import LANES
from busload.workers.engines.protocol import Item
from busload.workers.runtime.intake import as_failure
from busload.workers.runtime.lane_threads import LaneThreads
from busload.workers.runtime.progress import Progress
from busload.workers.runtime.request import Request

# One fetches and decodes a request while the tokenizer's own threads work on the other's.
THREADS_PER_LANE = 2
# Up to this size a request takes a few milliseconds at worst, and mostly less than a change of threads.
_SMALL_BYTES = 16 * 2**10
# The drain thread spends no longer than this on small ones before it settles again.
_SLICE_SECONDS = 0.02
# A lane with this much still to prepare is not claimed from.
_MAX_PENDING_BYTES = 32 * 2**20
# Requests that wait for a check or a grammar take no room from others, but a lane holds only so many.
_MAX_SET_ASIDE = 64
_RETRY_SECONDS = 0.1


class Preparer:
    """Prepares small requests on the drain thread, in slices, and large ones on their lane's threads."""

    def __init__(
        self,
        prepare: Callable[[Request, Fetched], None],
        progress: Progress,
        threads: LaneThreads,
        wake: Callable[[], None],
    ) -> None:
        self._prepare = prepare
        self._progress, self._threads = progress, threads
        self._wake_drain = wake
        self._small = [deque[Request]() for _ in LANES]
        self._prepared = deque[Request]()
        self._set_aside: list[dict[Request, set[Future[Any]]]] = [{} for _ in LANES]
        self._began: dict[int, float] = {}
        self._pending_items = [0 for _ in LANES]
        self._pending_bytes = [0 for _ in LANES]
        self._pending_tenants = [Counter[str]() for _ in LANES]

    @property
    def has_small(self) -> bool:
        """Whether `collect` has more to do at once."""
        return any(self._small)

    @property
    def is_idle(self) -> bool:
        return not any(self._pending_tenants) and not any(self._set_aside)

    def room(self, wanted: Sequence[int]) -> list[int]:
        """How many items are worth claiming from each lane, besides those that are on their way."""
        room = [wanted[lane] - self._pending_items[lane] for lane in LANES]
        return [0 if room[lane] <= 0 or self._is_full(lane) else room[lane] for lane in LANES]

    def tenants(self, lane: int) -> set[str]:
        """Those whose requests use up a lane's room, so that any further claim should be for others."""
        aside = self._set_aside[lane] if self._is_full(lane) else {}
        return {*self._pending_tenants[lane], *(request.claim.tenant for request in aside)}

    def add(self, request: Request) -> None:
        self._count(request, 1)
        claim = request.claim
        # A resumed generation comes with all of its events so far, however many.
        if claim.size <= _SMALL_BYTES and claim.is_whole:
            self._small[claim.lane].append(request)
        else:
            request.was_slow = True
            self._threads.put(claim.lane, partial(self._work_on, request))

    def collect(self) -> list[Request]:
        """The requests that have become ready since the last call, and are still wanted."""
        stop = time.monotonic() + _SLICE_SECONDS
        for line in self._small:
            while line and time.monotonic() < stop:
                request = line.popleft()
                self._run(request, _in_hand(request.claim))
        ready = []
        for request in [self._prepared.popleft() for _ in range(len(self._prepared))]:
            self._count(request, -1)
            if work := _awaited(request):
                self._set_aside[request.claim.lane][request] = work
                request.was_slow = True
                for each in work:
                    each.add_done_callback(lambda _: self._wake_drain())
            else:
                ready.append(request)
        return [request for request in ready + self._release() if not request.dropped]

    def oldest_call(self) -> float | None:
        """When the work began on the large request that has taken longest. Fetching it does not count."""
        return min(list(self._began.values()), default=None)

    def _is_full(self, lane: int) -> bool:
        aside = self._set_aside[lane]
        size = self._pending_bytes[lane] + sum(request.claim.size for request in aside)
        return size >= _MAX_PENDING_BYTES or len(aside) >= _MAX_SET_ASIDE

    def _work_on(self, request: Request, lease: Lease) -> None:
        claim = request.claim
        fetched = None if request.dropped else _in_hand(claim) or self._fetch(claim, lease)
        self._began[threading.get_ident()] = time.monotonic()
        self._run(request, fetched)
        del self._began[threading.get_ident()]

    def _fetch(self, claim: Claim, lease: Lease) -> Fetched | None:
        """Waits out an outage, which is no fault of the request's."""
        while True:
            with self._progress.attempt("fetch a large request"):
                return lease.fetch(claim)
            time.sleep(_RETRY_SECONDS)

    def _run(self, request: Request, fetched: Fetched | None) -> None:
        if fetched is None:
            request.phase = "lost"
        elif not request.dropped:
            self._prepare(request, fetched)
        self._prepared.append(request)

    def _release(self) -> list[Request]:
        """Those of the requests set aside that wait no longer."""
        ready = []
        for lane in self._set_aside:
            for request, work in list(lane.items()):
                if request.dropped or all(each.done() for each in work):
                    del lane[request]
                    if request.dropped:
                        _give_up_check(request)
                        continue
                    for each in work:
                        if error := each.exception():
                            request.error = as_failure(request, error)
                    if request.phase == "checking" and not request.error:
                        request.phase, request.check = "checked", None
                        self.add(request)  # only now may its engine see it
                    else:
                        ready.append(request)
        return ready

    def _count(self, request: Request, sign: int) -> None:
        claim = request.claim
        self._pending_items[claim.lane] += sign * claim.items
        self._pending_bytes[claim.lane] += sign * claim.size
        tenants = self._pending_tenants[claim.lane]
        tenants[claim.tenant] += sign
        if not tenants[claim.tenant]:
            del tenants[claim.tenant]


def _awaited(request: Request) -> set[Future[Any]]:
    """The check of its body, if that is as far as it has come; or else what its engine left running."""
    if request.check:
        return {request.check}
    return {item.ready for item in request.items if isinstance(item, Item) and item.ready}


def _give_up_check(request: Request) -> None:
    """It loses its place in line. An engine's work goes on, since other requests may share it."""
    if request.check:
        request.check.cancel()


def _in_hand(claim: Claim) -> Fetched | None:
    """All that there is to fetch, if it came with the claim."""
    return Fetched(claim.message) if claim.message and claim.is_whole else None
