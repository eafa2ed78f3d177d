"""`min_replicas`: a reply is passed on only once enough replicas have all that it may tell of.

The wait follows the call, on the caller's side, and not the write. So it also covers what another connection
wrote, such as the result that a poll finds or the first copy of a repeat, and no worker waits to settle.
"""

import math
import time
from typing import Any

from busload.errors import BusloadError, Overloaded, RedisUnavailable
from busload.store import keys
from busload.store.connection.address import Address
from busload.store.connection.outages import OutageLog
from busload.store.connection.primary import watch_of
from busload.store.connection.sockets import pipeline
from busload.wire.tenants import own_id

# How long one attempt waits, besides the time that large values take.
WAIT_SECONDS = 0.25
_JUST_NOW_SECONDS = 0.1


class TooFewReplicas(RedisUnavailable):
    """The primary answers, and has run the call, but that could still be lost with it."""


def replicas_needed(address: Address) -> int:
    return int(watch_of(address).has_replica) if address.min_replicas is None else address.min_replicas


def wait_commands(address: Address, seconds: float) -> list[tuple[Any, ...]]:
    """The last one's reply is the number of replicas that have every write so far.

    WAIT covers only what came before this connection's last write. A message to nobody counts as one: it is
    replicated, takes no memory, and stays out of the append-only file.
    """
    return [("PUBLISH", keys.REPLICATED, ""), ("WAIT", replicas_needed(address), round(seconds * 1000))]


def describe_shortage(address: Address, replicas: int) -> str:
    needed = address.min_replicas or 1
    return f"Redis at {address} has too few replicas: {replicas} kept up, and min_replicas is {needed}"


class Replicas:
    """The replicas, as an asyncio connection finds them. With `logs`, it says when there are too few."""

    def __init__(self, address: Address, connection: Any, *, logs: bool) -> None:
        self._address, self._connection = address, connection
        self._outage = OutageLog("Redis has enough replicas again") if logs else None
        self._count = 0
        self._kept_up_at = -math.inf

    @property
    def kept_up_just_now(self) -> bool:
        return time.monotonic() - self._kept_up_at < _JUST_NOW_SECONDS

    async def wait(self, seconds: float) -> bool:
        """Whether enough of them come to have every write so far, within this time."""
        self._kept_up_at = -math.inf
        if not self._connection.is_connected:
            await self._connection.connect()  # by when the Sentinels have answered
        if replicas_needed(self._address):
            replies = await pipeline(self._connection, wait_commands(self._address, seconds))
            if refusals := [reply for reply in replies if isinstance(reply, Exception)]:
                raise refusals[0]
            self._count = replies[-1]
            if self._count < replicas_needed(self._address):
                return False
            self._kept_up_at = time.monotonic()
        if self._outage:
            self._outage.note_success()
        return True

    def refusal(self, admitted_id: str | None, *, sent: bool) -> BusloadError:
        """For a call that has waited long enough: an admission, if it has an id."""
        cause = describe_shortage(self._address, self._count)
        if self._outage:
            self._outage.note_failure(cause)
        if admitted_id is None:
            return TooFewReplicas(f"{cause}, so a failover could undo its answer; try again")
        if not sent:
            return Overloaded(f"{cause}, so nothing was queued; try again in 1 s")
        return TooFewReplicas(
            f"{cause}. The request is not accepted, and yet may run; "
            f"send it again with the request_id {own_id(admitted_id)!r}"
        )
