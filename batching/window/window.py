"""The window: which items make the next batch, and when it leaves."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from busload.batching.fairness import FairShare
from busload.batching.window.line import SLICES_PER_BATCH, URGENCY_SECONDS, Line, Span, Ticket
from busload.batching.window.pace import Limits, Pace
from busload.wire.lanes import LANES

T = TypeVar("T")

# A slice that is made for a light tenant spends at least this many times its fixed cost on tokens.
SLICE_OVER_FIXED_COST = 4

# "priority": the batch left early, so as not to wait behind another lane's batch that was due.
Reason = Literal["size", "tokens", "time", "priority"]


@dataclass(slots=True)
class WindowBatch(Generic[T]):
    spans: list[Span[T]]
    size: int
    tokens: int
    oldest: float
    reason: Reason
    hurried: bool = False  # light tenants' items went first


class Window(Generic[T]):
    """Holds claimed requests, and closes a batch on size, tokens or time.

    A batch is drawn from one lane, and mixes its tenants.
    """

    def __init__(self, pace: Pace, lower_lane_share: float = 0.1) -> None:
        self._pace = pace
        self._share: FairShare[int] = FairShare(lower_lane_share)
        self._lines: list[Line[T]] = [Line() for _ in LANES]
        self._ceiling = Limits(size=2**31, tokens=2**62, wait=math.inf)

    def __len__(self) -> int:
        return sum(line.items for line in self._lines)

    def add(self, ticket: Ticket[T], now: float) -> None:
        self._lines[ticket.lane].add(ticket, now, little=self._pace.limits(now).tokens // SLICES_PER_BATCH)
        self._pace.arrived(ticket.arrived, len(ticket.tokens), sum(ticket.tokens))

    def remove(self, ticket: Ticket[T]) -> None:
        """Withdraw whatever is left of a request."""
        if ticket.taken < len(ticket.tokens):
            line = self._lines[ticket.lane]
            line.tickets.remove(ticket)
            line.advance(ticket, len(ticket.tokens), served=False)

    def shrink(self, size: int, tokens: int) -> None:
        """Never again form a batch past these limits, whatever the pace allows."""
        self._ceiling = self._capped(Limits(max(size, 1), max(tokens, 1), math.inf))

    def room(self, now: float) -> list[int]:
        """How many more items each lane needs to fill its next batch, or with a fast engine its next few."""
        room, batches = [], self._pace.batches_in_hand
        for line, limits in zip(self._lines, self._limits(now), strict=True):
            by_tokens = math.ceil((batches * limits.tokens - line.tokens) / max(line.item_tokens, 1))
            room.append(max(0, min(batches * limits.size - line.items, by_tokens)))
        return room

    def tenants(self, lane: int) -> Collection[str]:
        """Those that have enough waiting in a lane, so that a further claim should be for others."""
        return self._lines[lane].well_stocked()

    def due(self, now: float) -> float:
        """When time will close a batch, if nothing else arrives."""
        oldest = min((ticket.arrived for line in self._lines for ticket in line.tickets), default=math.inf)
        return oldest + self._pace.limits(now).wait

    def take(self, now: float) -> WindowBatch[T] | None:
        """The next batch, if the window has closed on one."""
        limits = self._limits(now)
        drafts = {
            lane: self._draft(line, limits[lane], now) for lane, line in enumerate(self._lines) if line.items
        }
        if all(batch.reason == "priority" for batch in drafts.values()):
            return None
        lane = self._share.choose({lane: batch.tokens for lane, batch in drafts.items()})
        batch, line = drafts[lane], self._lines[lane]
        self._share.record({lane: batch.tokens}, drafts)
        for span in batch.spans:
            line.advance(span.ticket, span.stop, served=True)
        line.tickets = [ticket for ticket in line.tickets if ticket.taken < len(ticket.tokens)]
        line.last_used, line.hurried = now, batch.hurried
        return batch

    def _capped(self, limits: Limits) -> Limits:
        ceiling = self._ceiling
        return Limits(min(limits.size, ceiling.size), min(limits.tokens, ceiling.tokens), limits.wait)

    def _draft(self, line: Line[T], limits: Limits, now: float) -> WindowBatch[T]:
        """The batch that a lane would send now.

        Light tenants get a short one, with only as much of a backlog as costs less than another batch would.
        Two such never follow each other, or busy light tenants could shut the backlog out.
        """
        break_even = self._pace.break_even_tokens()
        light = line.light_tokens() if line.crowds_a_light_tenant(now) else 0
        if break_even is None or not light or line.hurried:
            return _gather(line, limits, now, hurried=False)
        return _gather(line, _within(limits, light + break_even), now, hurried=True)

    def _limits(self, now: float) -> list[Limits]:
        """The limits of each lane's next batch."""
        whole = self._capped(self._pace.limits(now))
        sliced = _within(whole, whole.tokens // SLICES_PER_BATCH)
        # Where most of a batch's cost is fixed, a slice would be no quicker, and would waste the engine.
        least = SLICE_OVER_FIXED_COST * (self._pace.break_even_tokens() or 0)
        crowded = _within(whole, max(sliced.tokens, least))
        limits, below_urgent = [], False
        for line in self._lines:
            limits.append(sliced if below_urgent else crowded if line.crowds_a_light_tenant(now) else whole)
            below_urgent = below_urgent or now - line.last_used < URGENCY_SECONDS
        return limits


def _within(limits: Limits, tokens: float) -> Limits:
    return Limits(limits.size, max(1, int(min(limits.tokens, tokens))), limits.wait)


def _gather(line: Line[T], limits: Limits, now: float, *, hurried: bool) -> WindowBatch[T]:
    """A lane's next items, up to the limits. The reason stays "priority" if nothing closes the batch."""
    batch: WindowBatch[T] = WindowBatch([], 0, 0, math.inf, "priority", hurried)
    if any(_fill(batch, span, limits) for span in line.in_order(light_first=hurried)):
        return batch
    # Requests with other keys can use up the lane's room, and then no more will be claimed.
    if line.items >= limits.size:
        batch.reason = "size"
    elif line.tokens >= limits.tokens:
        batch.reason = "tokens"
    elif now >= min(ticket.arrived for ticket in line.tickets) + limits.wait:
        batch.reason = "time"
    return batch


def _fill(batch: WindowBatch[T], span: Span[T], limits: Limits) -> bool:
    """Add as many of a span's items as fit, and say whether the batch is full."""
    ticket, stop = span.ticket, span.start
    while stop < span.stop and batch.reason == "priority":
        if batch.size and batch.tokens + ticket.tokens[stop] > limits.tokens:
            batch.reason = "tokens"
            break
        batch.size += 1
        batch.tokens += ticket.tokens[stop]
        stop += 1
        if batch.size >= limits.size:
            batch.reason = "size"
    if stop > span.start:
        batch.spans.append(Span(ticket, span.start, stop))
        batch.oldest = min(batch.oldest, ticket.arrived)
    return batch.reason != "priority"
