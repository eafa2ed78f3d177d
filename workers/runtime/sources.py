"""The queues that feed one engine: the model's own, and one for each adapter. They share its room evenly."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from busload.store.leases import Lease
from busload.wire.lanes import LANES
from busload.wire.models import ModelInfo
from busload.workers.runtime.claim_policy import ClaimPolicy, Order
from busload.workers.runtime.request import Request


@dataclass(eq=False)
class Source:
    """One queue, as the drain thread sees it. Each has a lease of its own."""

    adapter: str
    model: ModelInfo
    lease: Lease
    policy: ClaimPolicy
    last_served: float = 0.0

    def claim(self, order: Order, held: Collection[Request], now: float) -> list[Request]:
        holds_others = any(request.adapter != self.adapter for request in held)
        claimed = self.lease.claim(
            order.room, self.policy.reserved_id, order.passing, self.model.fingerprint, holds_others
        )
        self.policy.note_claim(order, claimed, now, busy=bool(held))
        if claimed.claims:
            self.last_served = now
        return [Request(claim, self.adapter) for claim in claimed.claims]


class Sources:
    def __init__(
        self,
        models: Mapping[str, ModelInfo],
        leases: Mapping[str, Lease],
        saturated_tenants: Callable[[int], set[str]],
    ) -> None:
        self._batch_size = size = models[""].max_batch_size or 1
        self._by_adapter = {
            adapter: Source(
                adapter, model, leases[adapter], ClaimPolicy(size, saturated_tenants, len(models))
            )
            for adapter, model in models.items()
        }

    def __getitem__(self, adapter: str) -> Source:
        return self._by_adapter[adapter]

    def __iter__(self) -> Iterator[Source]:
        return iter(self._by_adapter.values())

    def next_order(
        self, room: list[int], held: Collection[Request], now: float
    ) -> tuple[Source, Order] | None:
        """The claim to make now, if any. The queue with the least in hand is asked first."""
        if len(held) == 1 and next(iter(held)).claim.alone:
            return None  # a request that has killed workers is held all alone
        open_lanes = min(source.policy.open_lanes(now) for source in self)
        if len(self._by_adapter) == 1:
            order = self[""].policy.wanted(room, open_lanes, len(held), now)
            return order and (self[""], order)
        items = [Counter[str]() for _ in LANES]
        for request in held:
            items[request.claim.lane][request.adapter] += (
                request.unanswered if request.prepared else request.claim.items
            )

        def turn(source: Source) -> tuple[bool, int, float]:
            in_hand = sum(lane[source.adapter] for lane in items)
            return not source.policy.reserved_id, in_hand, source.last_served

        for source in sorted(self, key=turn):
            own = [max(room[lane], self._owed(source.adapter, items[lane])) for lane in LANES]
            if order := source.policy.wanted(own, open_lanes, len(held), now):
                return source, order
        return None

    def _owed(self, adapter: str, items: Counter[str]) -> int:
        """While another queue has more than its share of a lane, this one may fill its own regardless."""
        if not items:
            return 0
        share = max(1, self._batch_size // (len(items) + (adapter not in items)))
        return share - items[adapter] if max(items.values()) > share else 0
