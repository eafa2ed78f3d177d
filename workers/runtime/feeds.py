"""The queues that feed one engine. Its model and each adapter have two: the name's, and the version's."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from busload.store import keys
from busload.store.catalog.entries import Catalog
from busload.store.catalog.storage import read_catalog
from busload.store.claims import Claimed
from busload.store.leases import Lease
from busload.wire.lanes import LANES
from busload.wire.models import ModelInfo
from busload.workers.runtime.claim_policy import ClaimPolicy, Order
from busload.workers.runtime.request import Request

# A name's queue is polled for stock messages. A version's gets none, so only a lost notice leaves work there.
_NAME_POLL_SECONDS, _VERSION_POLL_SECONDS = 0.05, 1.0
# A worker with many names polls only as often as this many names would in all.
# A poll takes about a millisecond, which a busy worker takes from its model.
_NAMES_WHEN_IDLE, _NAMES_WHEN_BUSY = 8, 1
_NOTHING = [0 for _ in LANES]


@dataclass(eq=False)
class Feed:
    queue: str
    adapter: str
    model: ModelInfo
    policy: ClaimPolicy
    last_served: float = 0.0


class Feeds:
    """Decides which queue to claim from, and does. The model and its adapters share the engine evenly."""

    def __init__(
        self, models: Mapping[str, ModelInfo], lease: Lease, saturated_tenants: Callable[[int], set[str]]
    ) -> None:
        self._models, self._lease = models, lease
        self._batch_size = size = models[""].max_batch_size or 1
        self._catalog = Catalog()
        self.by_queue = {
            queue: Feed(queue, adapter, model, ClaimPolicy(size, saturated_tenants))
            for adapter, model in models.items()
            for queue in (keys.version_queue(model.queue, model.fingerprint or ""), model.queue)
        }

    def polls(self) -> list[float]:
        return [feed.policy.next_poll for feed in self.by_queue.values()]

    def may_have_work(self, now: float) -> bool:
        return any(feed.policy.may_have_work(now) for feed in self.by_queue.values())

    def noticed(self, queue: str, tenant: str, now: float, busy: bool) -> None:
        self.by_queue[queue].policy.noticed(tenant, now, busy)

    def note_stock_message(self, adapter: str, now: float) -> None:
        self.by_queue[self._models[adapter].queue].policy.note_stock_message(now)

    def next_order(
        self, room: list[int], open_lanes: int, held: Collection[Request], now: float
    ) -> tuple[Feed, Order] | None:
        """The claim to make now, if any. The queue with the least in hand is asked first."""
        in_hand = _items_in_hand(held if len(self._models) > 1 else ())

        def precedence(feed: Feed) -> tuple[int, float]:
            return sum(lane[feed.adapter] for lane in in_hand.values()), feed.last_served

        feeds = [feed for feed in self.by_queue.values() if feed.policy.may_have_work(now)]
        for feed in sorted(feeds, key=precedence):
            own = list(room)
            for lane, items in in_hand.items():
                own[lane] = max(own[lane], self._owed(feed.adapter, items))
            if order := feed.policy.wanted(own, open_lanes, now):
                return feed, order
        return None

    def claim(self, feed: Feed, order: Order, now: float, busy: bool, names: int) -> list[Request]:
        """`names` is how many the worker polls in all."""
        if not (claimed := self._try_claim(feed, order)):
            self._catalog = read_catalog(
                self._lease.connection, [each.queue for each in self._models.values()]
            )
            claimed = self._try_claim(feed, order) or Claimed([], _NOTHING)
        feed.policy.note_claim(order, claimed, now, _longest_pause(feed, busy, names))
        if claimed.claims:
            feed.last_served = now
        return [Request(claim, feed.model) for claim in claimed.claims]

    def _try_claim(self, feed: Feed, order: Order) -> Claimed | None:
        """None if the catalog has changed. A standby asks its name's queue only to learn of that."""
        generation, model = self._catalog.generation, feed.model
        if feed.queue != model.queue or self._catalog.entry(model.queue).current == model.fingerprint:
            return self._lease.claim(feed.queue, generation, order.room, order.passing, model.result_ttl)
        return self._lease.claim(feed.queue, generation, _NOTHING) and Claimed([], _NOTHING)

    def _owed(self, adapter: str, items: Counter[str]) -> int:
        """While another has more than its share of a lane, this adapter may fill its own regardless."""
        share = max(1, self._batch_size // (len(items) + (adapter not in items)))
        return share - items[adapter] if max(items.values()) > share else 0


def _longest_pause(feed: Feed, busy: bool, names: int) -> float:
    pause = _NAME_POLL_SECONDS if feed.queue == feed.model.queue else _VERSION_POLL_SECONDS
    return pause * max(1, names / (_NAMES_WHEN_BUSY if busy else _NAMES_WHEN_IDLE))


def _items_in_hand(held: Collection[Request]) -> dict[int, Counter[str]]:
    """By lane and adapter."""
    items: dict[int, Counter[str]] = {}
    for request in held:
        count = request.unanswered if request.phase == "prepared" else request.claim.items
        items.setdefault(request.claim.lane, Counter())[request.adapter] += count
    return items
