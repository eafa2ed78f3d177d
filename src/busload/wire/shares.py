"""How tenants share something that is limited: a gateway's calls, bytes or disk, or turns at slow work."""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Generic, TypeVar

# Of what the others leave. The store holds a tenant to the same share of a lane.
SHARE = 0.8

H = TypeVar("H")


class Pool(Generic[H]):
    """A tenant may hold its share, or any one amount unless the pool is full. Tenants that wait take turns.

    The tenant None is everyone, where there are no tenants, and may fill the pool.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = 0
        self.holders: dict[H, tuple[str | None, int]] = {}  # each with its tenant and amount
        self.lines: dict[str | None, OrderedDict[H, tuple[int, Callable[[], None]]]] = {}
        self._held: defaultdict[str | None, int] = defaultdict(int)
        self._is_serving = False

    def held_by(self, holder: H) -> int:
        return self.holders[holder][1] if holder in self.holders else 0

    def fits(self, tenant: str | None, more: int, slack: int = 0) -> bool:
        free, own = self.limit + slack - self.total, self._held[tenant]
        if not own:
            return free > 0
        return more <= free if tenant is None else own + more <= SHARE * (own + free)

    def hold(self, holder: H, tenant: str | None, amount: int) -> None:
        """Set what a holder has, whether or not it fits."""
        owner, before = self.holders.pop(holder, (tenant, 0))
        if amount:
            self.holders[holder] = tenant, amount
        self._held[owner] -= before
        self._held[tenant] += amount
        self.total += amount - before
        if self.lines and amount < before:
            if owner in self.lines:  # it has had its turn
                self.lines[owner] = self.lines.pop(owner)
            self._serve()

    def enqueue(self, holder: H, tenant: str | None, amount: int, granted: Callable[[], None]) -> None:
        """Hold an amount once it fits. To wait for more, a holder gives up what it has, and goes first."""
        line = self.lines.setdefault(tenant, OrderedDict())
        line[holder] = amount, granted
        line.move_to_end(holder, last=holder not in self.holders)
        self.hold(holder, tenant, 0)
        self._serve()

    async def acquire(self, holder: H, tenant: str | None, amount: int) -> None:
        granted = asyncio.Event()
        self.enqueue(holder, tenant, amount, granted.set)
        try:
            await granted.wait()
        except asyncio.CancelledError:
            self.leave(holder, tenant)
            raise

    def leave(self, holder: H, tenant: str | None) -> None:
        """Give up an amount, or a place in line."""
        self.lines.get(tenant, OrderedDict()).pop(holder, None)
        self.hold(holder, tenant, 0)
        self._serve()

    def _serve(self) -> None:
        if self._is_serving:  # a holder is leaving as soon as it was served
            return
        self._is_serving = True
        try:
            while self._serve_one():
                pass
        finally:
            self._is_serving = False

    def _serve_one(self) -> bool:
        self.lines = {tenant: line for tenant, line in self.lines.items() if line}
        for tenant, line in self.lines.items():
            holder, (amount, granted) = next(iter(line.items()))
            if self.fits(tenant, amount):
                del line[holder]
                self.hold(holder, tenant, amount)
                granted()
                return True
        return False
