"""When a claim from a queue is worth a call to Redis."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from busload.store.claims import Claimed
from busload.wire.lanes import LANES
from busload.wire.tenants import CONTENDERS, DEFAULT_TENANT

# A stock `send_task` comes without a notice, so a worker also polls: soon after one, and then less often.
_FIRST_POLL = 0.004
# A busy worker heeds a notice this much later, so that an idle one gets the request.
_BUSY_DELAY = 0.002


class Order(NamedTuple):
    """What to ask of a claim."""

    room: list[int]  # items from each lane
    passing: dict[int, set[str]]  # by lane, the tenants to take nothing from


class ClaimPolicy:
    """Claims at once while there is a backlog or after a notice, and otherwise only now and then.

    Where tenants exist, a lane with no room is still asked for the tenants that the worker holds little of.
    So one tenant's next batch, or its huge request, keeps no other waiting.
    """

    def __init__(self, batch_size: int, saturated_tenants: Callable[[int], set[str]]) -> None:
        self._batch_size, self._saturated_tenants = batch_size, saturated_tenants
        self._shared = False
        self._passed: dict[int, set[str]] = {}
        self._newcomers: set[str] = set()  # tenants with a notice, whose request may still be in line
        self.next_poll = 0.0
        self._pause = 1.0
        self._backlog: Sequence[int] = [0 for _ in LANES]

    def may_have_work(self, now: float) -> bool:
        return now >= self.next_poll or any(self._backlog)

    def noticed(self, tenant: str, now: float, busy: bool) -> None:
        self._shared |= tenant not in ("", DEFAULT_TENANT)
        self._newcomers.add(tenant)
        self.next_poll = min(self.next_poll, now + _BUSY_DELAY * busy)

    def wanted(self, room: list[int], open_lanes: int, now: float) -> Order | None:
        """What to ask now of the first so many lanes, if anything."""
        room = [room[lane] if lane < open_lanes else 0 for lane in LANES]
        passing = self._to_pass(room) if self._shared and open_lanes == len(LANES) else {}
        due = now >= self.next_poll
        for_more = any(room[lane] and (due or self._backlog[lane]) for lane in LANES)
        for_others = any(
            due or (self._backlog[lane] and self._may_hold_others(lane, tenants))
            for lane, tenants in passing.items()
        )
        if not (for_more or for_others):
            return None
        spare = {lane: max(1, self._batch_size // (len(tenants) + 1)) for lane, tenants in passing.items()}
        return Order([spare.get(lane, room[lane]) for lane in LANES], passing)

    def note_claim(self, order: Order, claimed: Claimed, now: float, longest_pause: float) -> None:
        self._shared, self._backlog = claimed.shared, claimed.left
        self._passed = {lane: set(tenants) for lane, tenants in order.passing.items()}
        for claim in claimed.claims:
            self._passed.setdefault(claim.lane, set()).add(claim.tenant)
        if order.passing or not any(claimed.left):  # any other claim may have filled up with a backlog
            self._newcomers.clear()
        self._pause = min(self._pause * 2, longest_pause)
        self.next_poll = now + self._pause

    def note_stock_message(self, now: float) -> None:
        self._pause = _FIRST_POLL
        self.next_poll = min(self.next_poll, now + self._pause)

    def _may_hold_others(self, lane: int, saturated: set[str]) -> bool:
        """Asking again for the same tenants would find nothing new."""
        return not saturated >= self._passed.get(lane, set()) | self._newcomers

    def _to_pass(self, room: list[int]) -> dict[int, set[str]]:
        """For each lane with no room, the tenants that fill it, unless they are many already."""
        saturated = {lane: self._saturated_tenants(lane) for lane in LANES if not room[lane]}
        return {lane: tenants for lane, tenants in saturated.items() if 0 < len(tenants) < CONTENDERS}
