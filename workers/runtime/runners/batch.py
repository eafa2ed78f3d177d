"""Runs a window's batches on an engine, and keeps one item's failure from the others."""

import logging
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from busload.batching.retry import RetryBudget
from busload.batching.window.line import Ticket
from busload.batching.window.pace import Pace
from busload.batching.window.window import Window, WindowBatch
from busload.errors import BusloadError, ItemError, TransientError
from busload.logs import without_text
from busload.workers.engines.failures import is_fatal, is_out_of_memory
from busload.workers.engines.protocol import BatchEngine, Item, Outage
from busload.workers.runtime.device import Seat
from busload.workers.runtime.observer import Call, Observer
from busload.workers.runtime.request import Request
from busload.workers.runtime.runners.base import Runner

log = logging.getLogger(__name__)

# After this many transient errors a batch is split as well, in case one item is their cause.
_RETRIES_BEFORE_SPLIT = 3

# A request, an item's place in it, and the item. A named tuple would cost more than all that is done with it.
RequestItem = tuple[Request, int, Item]


class BatchRunner(Runner):
    def __init__(
        self,
        engine: BatchEngine,
        pace: Pace,
        share: float,
        observer: Observer,
        wake: Callable[[], None],
        seat: Seat,
    ) -> None:
        super().__init__(observer, wake, seat)
        self._engine = engine
        self._pace = pace
        self._window: Window[list[RequestItem]] = Window(pace, share)
        self._tickets: dict[Request, Ticket[list[RequestItem]]] = {}
        self._finished: list[Request] = []
        self._retries = RetryBudget()

    def room(self) -> list[int]:
        with self._changed:
            return self._window.room(time.monotonic())

    def saturated_tenants(self, lane: int) -> set[str]:
        with self._changed:
            return set(self._window.tenants(lane))

    def note_round_trip(self, seconds: float) -> None:
        with self._changed:
            self._pace.called_redis(seconds)

    def add(self, requests: Sequence[Request]) -> None:
        now = time.monotonic()
        with self._changed:
            for request in requests:
                claim = request.claim
                slots = enumerate(request.items)
                rows = [(request, at, item) for at, item in slots if isinstance(item, Item)]
                tokens = [item.tokens for _, _, item in rows]
                ticket = Ticket(rows, tokens, claim.lane, claim.arrived, claim.deadline, rows[0][2].key)
                ticket.tenant, ticket.weight, ticket.backlog = claim.tenant, claim.weight, claim.backlog
                self._tickets[request] = ticket
                self._window.add(ticket, now)
            self._changed.notify_all()

    def drop(self, request: Request) -> None:
        if ticket := self._tickets.pop(request, None):
            with self._changed:
                request.spent.tokens = sum(ticket.tokens[: ticket.taken])
                self._window.remove(ticket)

    def collect(self) -> list[Request]:
        with self._changed:
            finished, self._finished = self._finished, []
        return [request for request in finished if self._tickets.pop(request, None)]

    def work(self) -> None:
        while batch := self._next_batch():
            began = time.monotonic()
            rows = [row for span in batch.spans for row in span.ticket.request[span.start : span.stop]]
            if not any(request.wanted(began) for request, _, _ in rows):
                continue  # a batch that never ran says nothing of what one costs
            self._run_or_split(rows, closed_by=batch.reason)
            now = time.monotonic()
            with self._changed:
                self._pace.ran(now, batch.size, batch.tokens, now - began, batch.oldest)

    def _next_batch(self) -> WindowBatch[list[RequestItem]] | None:
        """It is formed only once the model has its turn, so that it takes in whatever came meanwhile."""
        while self._await_items():
            self._seat.take()
            with self._changed:
                if batch := self._window.take(now := time.monotonic()):
                    if batch.reason in ("size", "tokens"):
                        self._wake_drain()  # to claim the batch after this
                    return batch
                self._seat.leave()
                if len(self._window) and not self._closed:
                    self._changed.wait(max(self._window.due(now) - now, 0.0))
        return None

    def _await_items(self) -> bool:
        with self._changed:
            if self._finished:
                self._wake_drain()
            while not (self._closed or len(self._window)):
                self._seat.leave()
                self._changed.wait()
            return not self._closed

    def _run_or_split(self, rows: list[RequestItem], failures: int = 0, closed_by: str | None = None) -> bool:
        """Give every row a value. False if one of them made the model raise even when alone."""
        now = time.monotonic()
        wanted = {request for request in _requests(rows) if request.wanted(now)}
        if not (rows := [row for row in rows if row[0] in wanted]):
            return True
        try:
            self._store(rows, self._call(rows, closed_by, retry=failures > 0))
            self._retries.succeeded()
            return True
        except Exception as error:
            if is_fatal(error):
                raise
            # Its traceback holds the call's tensors, and the next call may need their memory.
            raised = error.with_traceback(None)
        if isinstance(raised, Outage):
            self._postpone(rows, raised)
            return True
        if isinstance(raised, TransientError):
            failures += 1
            delay = self._retries.delay(failures, time.monotonic(), raised.retry_after)
            if delay is not None:
                self._wake_drain()
                time.sleep(delay)
                if len(rows) == 1 or failures < _RETRIES_BEFORE_SPLIT:
                    return self._run_or_split(rows, failures)
        if len(rows) == 1:
            self._store(rows, [raised])
            return False
        half = len(rows) // 2
        passed = [self._run_or_split(part, failures) for part in (rows[:half], rows[half:])]
        if all(passed) and _cause(raised) == "out_of_memory":
            self._shrink(len(rows) - half, sum(item.tokens for _, _, item in rows) // 2)
        return all(passed)

    def _call(self, rows: list[RequestItem], closed_by: str | None, *, retry: bool) -> Sequence[Any]:
        items, places = _distinct(rows)
        requests = _requests(rows)
        tokens = sum(item.tokens for item in items)
        with self._timed() as began:
            call = Call(next(self._call_ids), requests, len(rows), tokens, began, 0, closed_by, retries=retry)
            fresh = [request for request in requests if request.spent.started is None]
            for request in fresh:
                request.spent.started = began
            self._observer.started(fresh)
            try:
                output = self._engine.run(items)
                if len(output.values) != len(items):
                    counts = f"{len(output.values)} outputs for {len(items)} inputs"
                    raise ItemError(f"it returned {counts}, and must return one for each", code="bad_output")
                call.padding = output.padding
            except Exception as error:
                call.error = _cause(error)
                log.warning(
                    "a batch of %d raised %s", len(rows), without_text(error), extra={"batch_id": call.id}
                )
                raise
            finally:
                call.seconds = time.monotonic() - began
                for request in requests:
                    request.spent.note_call(began, call.seconds, len(rows))
                self._observer.called(call)
        if output.tokens is not None:
            for (_, _, item), place in zip(rows, places, strict=True):
                item.tokens = output.tokens[place]
        return [output.values[place] for place in places]

    def _store(self, rows: list[RequestItem], values: Sequence[Any]) -> None:
        with self._changed:
            for (request, position, _), value in zip(rows, values, strict=True):
                request.values[position] = _item_error(value) if isinstance(value, BaseException) else value
                request.unanswered -= 1
                if not request.unanswered:
                    self._finished.append(request)

    def _postpone(self, rows: list[RequestItem], outage: Outage) -> None:
        with self._changed:
            for request in _requests(rows):
                request.postpone(outage)
                self._finished.append(request)

    def _shrink(self, size: int, tokens: int) -> None:
        log.warning("out of memory: from now on a batch has at most %d items and %d tokens", size, tokens)
        with self._changed:
            self._window.shrink(size, tokens)


def _requests(rows: list[RequestItem]) -> list[Request]:
    return list({request: None for request, _, _ in rows})


def _distinct(rows: list[RequestItem]) -> tuple[list[Item], list[int]]:
    """The items to compute, and each row's place among them."""
    items: list[Item] = []
    seen: dict[Hashable, int] = {}
    places = []
    for _, _, item in rows:
        place = len(items) if item.identity is None else seen.setdefault(item.identity, len(items))
        if place == len(items):
            items.append(item)
        places.append(place)
    return items, places


def _cause(error: BaseException) -> str:
    if isinstance(error, TransientError):
        return "transient"
    return "out_of_memory" if is_out_of_memory(error) else "model_error"


def _item_error(error: BaseException) -> ItemError:
    if isinstance(error, BusloadError):
        return ItemError(error.message, code=error.code)
    return ItemError(f"{type(error).__name__}: {error}"[:2000], code=_cause(error))
