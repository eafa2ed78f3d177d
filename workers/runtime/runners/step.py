"""Keeps a generating engine stepping, and turns its deltas into events off the model's thread."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from busload.batching.fairness import VirtualClock
from busload.errors import ItemError
from busload.wire.lanes import LANES
from busload.workers.engines.protocol import Delta, Item, Outage, SavedProgress, Step, StepEngine
from busload.workers.runtime import streams
from busload.workers.runtime.device import Seat
from busload.workers.runtime.observer import Call, Observer
from busload.workers.runtime.request import Request
from busload.workers.runtime.runners.base import Runner

# Sequences held beyond a full batch, so that a freed place is filled in the very next step.
_PREFETCH = 2
# Steps that only continue answers are stored together, this often. Storing and sending each one would take a
# tenth of a fast model's time, and no reader could tell.
_FLUSH_SECONDS = 0.04


class StepRunner(Runner):
    def __init__(
        self,
        engine: StepEngine,
        wait: float,
        share: float,
        observer: Observer,
        wake: Callable[[], None],
        seat: Seat,
    ) -> None:
        super().__init__(observer, wake, seat)
        self._engine = engine
        self._wait = wait
        self._reserved = math.ceil(share * engine.info.max_batch_size) + 1 if share else 0  # for each lane
        # The drain loop's.
        self._sequence_ids = itertools.count()
        self._sequences: dict[int, tuple[Request, int]] = {}
        self._by_request: dict[Request, list[int]] = {}
        self._postponed: dict[Request, Outage] = {}
        self._held = [0 for _ in LANES]
        self._clocks = [VirtualClock() for _ in LANES]
        # The engine thread's.
        self._running: set[int] = set()
        self._awaiting_first_token: set[int] = set()
        # Between the two.
        self._commands: list[Callable[[], None]] = []
        self.due = 0.0
        self._start_by = math.inf
        self._steps: deque[tuple[Step, float, float, float | None]] = deque()
        self._waiting = [0 for _ in LANES]

    def room(self) -> list[int]:
        room = []
        free = self._engine.info.max_batch_size + _PREFETCH
        for lane in LANES:
            free -= self._held[lane]
            wanted = max(free, self._reserved - self._held[lane], 0)
            room.append(wanted if self._waiting[lane] < _PREFETCH else 0)
        return room

    def saturated_tenants(self, lane: int) -> set[str]:
        """Those that hold their share of the places."""
        answers = self._clocks[lane].by_tenant
        weights = {
            tenant: self._sequences[next(iter(own))][0].claim.weight for tenant, own in answers.items()
        }
        places = self._engine.info.max_batch_size / max(sum(weights.values()), 1e-9)
        return {tenant for tenant, own in answers.items() if len(own) >= int(places * weights[tenant])}

    def add(self, requests: Sequence[Request]) -> None:
        commands = []
        for request in requests:
            claim = request.claim
            numbers = self._by_request[request] = []
            for index, item in enumerate(request.items):
                if isinstance(item, ItemError):
                    if not request.stream.stored:  # or an earlier worker has told the readers already
                        streams.record(request, index, Delta(index, error=item))
                elif progress := streams.progress(request, index):
                    numbers.append(number := next(self._sequence_ids))
                    self._sequences[number] = request, index
                    at = self._clocks[claim.lane].add(number, claim.tenant, claim.weight, request.adapter)
                    placed = replace(item, tenant=claim.cache_salt, virtual_time=at, adapter=request.adapter)
                    commands.append(partial(self._begin, number, placed, claim.lane, progress))
            self._held[claim.lane] += len(numbers)
        oldest = min((request.claim.arrived for request in requests), default=math.inf)
        self._enqueue(commands, start_by=oldest + self._wait)

    def drop(self, request: Request) -> None:
        self._postponed.pop(request, None)
        unfinished = [number for number in self._by_request.pop(request, ()) if self._forget(number)]
        self._enqueue([partial(self._abort, number) for number in unfinished])

    def collect(self) -> list[Request]:
        if not self._steps or (now := time.monotonic()) < self.due:
            return []
        self.due = now + _FLUSH_SECONDS
        changed: dict[Request, None] = {}
        while self._steps:
            step, began, seconds, kv_usage = self._steps.popleft()
            self._report(step, began, seconds, kv_usage)
            for delta in step.deltas:
                if delta.sequence not in self._sequences:
                    continue
                request, index = self._sequences[delta.sequence]
                streams.record(request, index, delta)
                request.spent.first_token = request.spent.first_token or began + seconds
                changed[request] = None
                if delta.finish_reason or delta.error:
                    self._forget(delta.sequence)
            for number in step.postponed.keys() & self._sequences.keys():
                request, _ = self._sequences[number]
                if request not in self._postponed or step.postponed[number].suspect:
                    self._postponed[request] = step.postponed[number]
                self._forget(number)
        # A request waits for its answers that still run, since the backend may not be able to continue them.
        for request in list(self._postponed):
            if self._sequences.keys().isdisjoint(self._by_request[request]):
                request.postpone(self._postponed.pop(request))
                changed[request] = None
        return list(changed)

    def work(self) -> None:
        while self._run_commands():
            self._seat.take()
            with self._timed() as began:
                step = self._engine.step()
            self._running -= {delta.sequence for delta in step.deltas if delta.finish_reason or delta.error}
            self._running -= step.postponed.keys()
            self._awaiting_first_token -= step.postponed.keys()
            self._publish(step, began, time.monotonic() - began)

    def _enqueue(self, commands: Sequence[Callable[[], None]], start_by: float = math.inf) -> None:
        if commands:
            with self._changed:
                self._commands += commands
                self._start_by = min(self._start_by, start_by)
                self._changed.notify()

    def _run_commands(self) -> bool:
        """Wait until there is something to step. From idle, the window holds the first requests back."""
        full = self._engine.info.max_batch_size
        while True:
            if not self._running:
                self._seat.leave()
            with self._changed:
                while not (self._closed or self._running) and len(self._commands) < full:
                    if (left := self._start_by - time.monotonic()) <= 0:
                        break
                    self._changed.wait(None if left == math.inf else left)
                if self._closed:
                    return False
                commands, self._commands = self._commands, []
                self._start_by = math.inf
            for command in commands:
                command()
            if self._running:
                return True
            self._publish(Step([]), time.monotonic(), 0.0)  # the engine has gone idle

    def _publish(self, step: Step, began: float, seconds: float) -> None:
        self._waiting = [self._engine.waiting(lane) for lane in LANES]
        self._steps.append((step, began, seconds, self._engine.kv_usage()))
        first = self._awaiting_first_token.intersection(delta.sequence for delta in step.deltas)
        self._awaiting_first_token -= first
        if first or step.postponed or any(delta.finish_reason or delta.error for delta in step.deltas):
            self.due = 0.0  # a caller is waiting for these
        if time.monotonic() >= self.due:
            self._wake_drain()

    def _begin(self, number: int, item: Item, lane: int, progress: SavedProgress) -> None:
        if last := self._engine.add(number, item, lane, progress):
            self._publish(Step([last]), time.monotonic(), 0.0)
        else:
            self._running.add(number)
            self._awaiting_first_token.add(number)

    def _abort(self, number: int) -> None:
        self._running.discard(number)
        self._awaiting_first_token.discard(number)
        self._engine.abort(number)

    def _forget(self, number: int) -> bool:
        if entry := self._sequences.pop(number, None):
            claim = entry[0].claim
            self._held[claim.lane] -= 1
            self._clocks[claim.lane].remove(number, claim.tenant, entry[0].adapter)
        return entry is not None

    def _report(self, step: Step, began: float, seconds: float, kv_usage: float | None) -> None:
        requests = list(dict.fromkeys(self._sequences[n][0] for n in step.sequences if n in self._sequences))
        fresh = [request for request in requests if request.spent.started is None]
        for request in requests:
            request.spent.note_call(began, seconds, len(step.sequences))
        self._observer.started(fresh)
        call = Call(next(self._call_ids), requests, len(step.sequences), step.tokens, began, seconds)
        call.padding = step.padding
        call.generated = sum(len(delta.token_ids) for delta in step.deltas)
        call.retries = step.retries
        call.preemptions = step.preemptions
        call.drafted = step.drafted
        call.accepted = step.accepted
        call.kv_usage = kv_usage
        self._observer.called(call)
