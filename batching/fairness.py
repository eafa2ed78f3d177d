"""Who goes next: lanes by urgency, though the lower ones keep a share, and a lane's tenants by weight."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, Generic, Protocol, TypeVar


class Rank(Hashable, Protocol):
    """Whose work something is. Ranks can only be compared, and the least is the most urgent."""

    def __lt__(self, other: Any, /) -> bool: ...


R = TypeVar("R", bound=Rank)


class FairShare(Generic[R]):
    """While lower ranks wait, they earn credit from every token that the first rank is served.

    A lower rank goes ahead of the first when its credit covers the cost.
    """

    def __init__(self, share: float) -> None:
        self._rate = share / (1 - share)
        self._credit: dict[R, float] = {}

    def credit(self, rank: R) -> float:
        return self._credit.get(rank, 0.0)

    def choose(self, costs: Mapping[R, int]) -> R:
        """Whose turn it is, given what a turn would cost each rank that has work."""
        first, *lower = sorted(costs)
        return next((rank for rank in lower if self.credit(rank) >= max(costs[rank], 1)), first)

    def record(self, served: Mapping[R, int], contenders: Collection[R]) -> None:
        """Account for the tokens of one turn. `contenders` are all the ranks that had work."""
        first, *lower = sorted(contenders)
        for rank in lower:
            earned = served.get(first, 0) * self._rate / len(lower)
            # Room that nobody more urgent wanted is free, so there is no debt.
            self._credit[rank] = max(0.0, self.credit(rank) + earned - served.get(rank, 0))

    def forget(self, rank: R) -> None:
        self._credit.pop(rank, None)


class TenantShares:
    """Virtual token counters (Sheng et al., arXiv 2401.00588): the tenant with the lowest count goes next.

    A count is the tokens that a tenant was served, over its weight. One that joins starts at the lowest
    count, so being idle saves nothing up. One that runs out of work stays until its count is the lowest, so a
    pause sheds no debt. Redis keeps these counts for all workers, by the same rule, in store/lua/claim.lua.
    """

    def __init__(self, weight_of: Callable[[str], float]) -> None:
        self.counts: dict[str, float] = {}
        self._weight_of = weight_of

    def join(self, tenant: str) -> None:
        if tenant not in self.counts:
            self.counts[tenant] = min(self.counts.values(), default=0.0)

    def charge(self, tenant: str, tokens: float) -> None:
        self.counts[tenant] += tokens / self._weight_of(tenant)


class VirtualClock:
    """An order among answers that each hold a place in a batch, in which tenants alternate by weight.

    A tenant's adapters alternate within its share. An answer's virtual time never changes, and lower ones go
    first. A newcomer starts level with the first answer there is.
    """

    def __init__(self) -> None:
        # Each answer's virtual time, by tenant and adapter. They are in order, and none is empty.
        self._lines: dict[str, dict[str, dict[int, float]]] = {}

    @property
    def by_tenant(self) -> dict[str, list[int]]:
        return {
            tenant: [answer for own in lines.values() for answer in own]
            for tenant, lines in self._lines.items()
        }

    def add(self, answer: int, tenant: str, weight: float, adapter: str = "") -> float:
        firsts = (next(iter(own.values())) for lines in self._lines.values() for own in lines.values())
        now = min(firsts, default=0.0)
        lines = self._lines.setdefault(tenant, {})
        own = lines.setdefault(adapter, {})
        own[answer] = next(reversed(own.values())) + len(lines) / weight if own else now
        return own[answer]

    def remove(self, answer: int, tenant: str, adapter: str = "") -> None:
        lines = self._lines[tenant]
        del lines[adapter][answer]
        if not lines[adapter]:
            del lines[adapter]
        if not lines:
            del self._lines[tenant]
