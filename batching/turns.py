"""Whose model call runs next on a shared device: by lane, then by tenant's weight, then evenly by model."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from busload.batching.fairness import FairShare, TenantShares


@dataclass(frozen=True)
class Bid:
    """A model's next call: its most urgent lane, and the weights of the tenants that it serves there."""

    lane: int
    tenants: Mapping[str, float]


class Turns:
    """All that is shared is device time. The lower lanes keep `share` of it."""

    def __init__(self, share: float) -> None:
        self._lanes = FairShare[int](share)
        # A charge is divided by its weight before it gets to these.
        self._tenants: defaultdict[int, TenantShares] = defaultdict(_even_shares)
        self._models: defaultdict[tuple[int, str], TenantShares] = defaultdict(_even_shares)
        self._last_microseconds: dict[str, int] = {}

    def choose(self, bids: Mapping[str, Bid]) -> str:
        # One whose requests were cancelled or handed back while it waited needs a turn only to find that out.
        if emptied := [name for name, bid in bids.items() if not bid.tenants]:
            return emptied[0]
        firsts = {lane: self._first_in(lane, bids) for lane in {bid.lane for bid in bids.values()}}
        costs = {lane: self._last_microseconds.get(name, 0) for lane, name in firsts.items()}
        return firsts[self._lanes.choose(costs)]

    def charge(self, name: str, bid: Bid, seconds: float, bids: Mapping[str, Bid]) -> None:
        """Account for a call. `bids` are those of the models that waited for it."""
        self._last_microseconds[name] = microseconds = round(seconds * 1e6)
        self._lanes.record({bid.lane: microseconds}, {bid.lane, *(other.lane for other in bids.values())})
        for tenant in bid.tenants:
            for shares, who in ((self._tenants[bid.lane], tenant), (self._models[bid.lane, tenant], name)):
                shares.join(who)
                shares.charge(who, seconds / sum(bid.tenants.values()))

    def forget(self, name: str) -> None:
        self._last_microseconds.pop(name, None)
        for shares in self._models.values():
            shares.counts.pop(name, None)

    def _first_in(self, lane: int, bids: Mapping[str, Bid]) -> str:
        in_lane = {name: bid.tenants for name, bid in bids.items() if bid.lane == lane}
        tenant = _least_served(self._tenants[lane], [each for own in in_lane.values() for each in own])
        return _least_served(
            self._models[lane, tenant], [name for name in in_lane if tenant in in_lane[name]]
        )


def _even_shares() -> TenantShares:
    return TenantShares(lambda _: 1.0)


def _least_served(shares: TenantShares, present: Collection[str]) -> str:
    """Whoever is absent and has the lowest count is dropped, so that being idle saves nothing up."""
    counts = shares.counts
    while counts and (lowest := min(counts, key=counts.__getitem__)) not in present:
        del counts[lowest]
    for each in present:
        shares.join(each)
    return min(present, key=counts.__getitem__)
