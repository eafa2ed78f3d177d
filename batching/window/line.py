"""One lane of a window: the requests that wait in it, and the order in which their items leave."""

import heapq
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

from busload.batching.fairness import TenantShares
from busload.wire.tenants import DEFAULT_TENANT

T = TypeVar("T")

# For this long after a lane was last used, the lanes below it run in slices of a batch, so that its next
# request finds the engine nearly free. So does a tenant with a backlog, after one with none used its lane.
URGENCY_SECONDS = 2.0
SLICES_PER_BATCH = 6
# A full worker claims more for light tenants until they have this many items waiting, all together.
FEW_ITEMS = 8

# Nearer deadlines go first, but only past requests that were claimed less than this long ago. Otherwise
# steady traffic with deadlines would starve a request that has none.
OVERTAKING_SECONDS = 5.0


@dataclass(slots=True, eq=False)
class Ticket(Generic[T]):
    """A request's place in line. It has at least one item."""

    request: T
    tokens: Sequence[int]  # of each of its items
    lane: int = 0
    arrived: float = 0.0
    deadline: float = math.inf
    key: Hashable = None
    tenant: str = DEFAULT_TENANT
    weight: float = 1.0  # its tenant's
    backlog: bool = False  # its tenant has more waiting in Redis
    taken: int = 0  # how many of its items have left
    added: float = 0.0

    def yields_to(self, newcomer: "Ticket[T]") -> bool:
        return newcomer.deadline < self.deadline and newcomer.added - self.added < OVERTAKING_SECONDS


class Span(NamedTuple, Generic[T]):
    """The items `start:stop` of a ticket."""

    ticket: Ticket[T]
    start: int
    stop: int


@dataclass(slots=True)
class _Waiting:
    """What one tenant has in a lane."""

    weight: float
    items: int = 0
    tokens: int = 0


class Line(Generic[T]):
    """One lane's tickets. Tenants alternate by weight, and each one's own go by deadline and arrival."""

    def __init__(self) -> None:
        self.tickets: list[Ticket[T]] = []
        self.items = self.tokens = 0
        self.last_used = -math.inf
        self.hurried = False  # its last batch put light tenants first
        self.item_tokens = 1.0  # a moving average of an item's length
        self.tenants: dict[str, _Waiting] = {}
        self._shares = TenantShares(lambda tenant: self.tenants[tenant].weight)
        # When each tenant last came with little and no backlog, oldest first.
        self._light: dict[str, float] = {}

    def add(self, ticket: Ticket[T], now: float, little: int) -> None:
        items, tokens = len(ticket.tokens), sum(ticket.tokens)
        ticket.added = self.last_used = now
        place = len(self.tickets)
        while place and self.tickets[place - 1].yields_to(ticket):
            place -= 1
        self.tickets.insert(place, ticket)
        self.item_tokens += (tokens / items - self.item_tokens) * min(1.0, items / 16)
        if ticket.tenant not in self.tenants:
            self.tenants[ticket.tenant] = _Waiting(ticket.weight)
            self._shares.join(ticket.tenant)
        self.tenants[ticket.tenant].weight = ticket.weight  # it may have been changed
        self._count(ticket.tenant, items, tokens)
        self._light.pop(ticket.tenant, None)
        if not ticket.backlog and self.tenants[ticket.tenant].tokens <= little:
            self._light[ticket.tenant] = now

    def advance(self, ticket: Ticket[T], stop: int, *, served: bool) -> None:
        """Take a ticket's items up to `stop` out of line."""
        tokens = sum(ticket.tokens[ticket.taken : stop])
        if served:
            self._shares.charge(ticket.tenant, tokens)
        self._count(ticket.tenant, ticket.taken - stop, -tokens)
        ticket.taken = stop

    def crowds_a_light_tenant(self, now: float) -> bool:
        """Whether one tenant has much waiting, while another is likely to be back soon with little."""
        while self._light and now - self._light[oldest := next(iter(self._light))] >= URGENCY_SECONDS:
            del self._light[oldest]
        return bool(self._light) and not self.tenants.keys() <= self._light.keys()

    def light_tokens(self) -> int:
        """Those that light tenants have waiting."""
        return sum(waiting.tokens for tenant, waiting in self.tenants.items() if tenant in self._light)

    def well_stocked(self) -> set[str]:
        """The tenants with items waiting, but for light ones while those have only a few."""
        light = self.tenants.keys() & self._light.keys()
        few = sum(self.tenants[tenant].items for tenant in light) < FEW_ITEMS
        return (self.tenants.keys() - light if few else set()) or set(self.tenants)

    def in_order(self, *, light_first: bool = False) -> Iterator[Span[T]]:
        """The items that can share a batch with the first, in the order in which they would leave."""
        # Of equal counts a light tenant goes first, and then the newest, since it has had nothing yet.
        counts = self._shares.counts
        newest_first = reversed(self.tenants)
        tenants = sorted(newest_first, key=lambda name: (counts[name], name not in self._light))
        ahead = [tenant for tenant in tenants if light_first and tenant in self._light]
        behind = [tenant for tenant in tenants if tenant not in ahead]
        first = next(ticket for ticket in self.tickets if ticket.tenant == (ahead or behind)[0])
        # A key may be unequal to itself, as NaN is.
        tickets = [ticket for ticket in self.tickets if ticket is first or ticket.key == first.key]
        if len(tenants) == 1:
            return (Span(ticket, ticket.taken, len(ticket.tokens)) for ticket in tickets)
        return chain(self._by_weight(ahead, tickets), self._by_weight(behind, tickets))

    def _by_weight(self, tenants: list[str], tickets: list[Ticket[T]]) -> Iterator[Span[T]]:
        turns = heapq.merge(*(self._turns(tenant, tickets) for tenant in tenants), key=itemgetter(0))
        return map(itemgetter(1), turns)

    def _turns(self, tenant: str, tickets: list[Ticket[T]]) -> Iterator[tuple[float, Span[T]]]:
        """Each of a tenant's items, after the count that the tenant would have by then."""
        count, weight = self._shares.counts[tenant], self.tenants[tenant].weight
        for ticket in tickets:
            for at in range(ticket.taken, len(ticket.tokens)) if ticket.tenant == tenant else ():
                yield count, Span(ticket, at, at + 1)
                count += ticket.tokens[at] / weight

    def _count(self, tenant: str, items: int, tokens: int) -> None:
        waiting = self.tenants[tenant]
        self.items += items
        self.tokens += tokens
        waiting.items += items
        waiting.tokens += tokens
        if not waiting.items:
            del self.tenants[tenant], self._shares.counts[tenant]
