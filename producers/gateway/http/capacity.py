"""What a gateway's connections may hold together, and which of them gives way when it is full."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

from busload.errors import Overloaded
from busload.wire.shares import Pool

# Connections past the limit, so that a probe is answered and a caller is told why it is refused.
SPARE_CONNECTIONS = 64
# A call this small may use a quarter more than the limit on bytes, so that large ones cannot lock it out.
_SMALL_CALL_BYTES = 64 * 2**10
# Replies can be much larger than requests.
_REPLY_FACTOR = 4
# A caller this far behind gives way to others at once, without the rest of its time.
_LAG_SECONDS = 1.0


@dataclass(frozen=True)
class GatewayLimits:
    connections: int = 10_000
    buffered_bytes: int = 128 * 2**20
    stall_seconds: float = 30.0


class Holder(Protocol):
    """A connection, as `Capacity` and its calls see it."""

    capacity: "Capacity"
    tenant: str | None  # of its latest call
    is_lost: bool

    def sending_lag(self) -> float: ...
    def reading_lag(self) -> float: ...
    def refuse(self, error: Overloaded) -> None: ...
    def close(self) -> None: ...
    def abort(self) -> None: ...


current_connection: ContextVar[Holder] = ContextVar("current_connection")


class Capacity:
    """Whoever has stopped gives way to whoever has not. If nobody has, the newcomer is refused."""

    def __init__(self, limits: GatewayLimits) -> None:
        self.limits = limits
        self.calls = Pool[Holder](limits.connections)
        self.requests = Pool[Holder](limits.buffered_bytes)  # bytes of unanswered calls
        self.replies = Pool[Holder](_REPLY_FACTOR * limits.buffered_bytes)  # downloaded, or not yet read
        self._idle: dict[Holder, None] = {}  # with no call under way; the longest so comes first

    def opened(self, connection: Holder) -> None:
        self._idle[connection] = None
        if len(self._idle) + self.calls.total > self.limits.connections + SPARE_CONNECTIONS:
            oldest = next(iter(self._idle))
            del self._idle[oldest]
            oldest.close()

    def closed(self, connection: Holder) -> None:
        self._idle.pop(connection, None)
        for pool in self.calls, self.requests, self.replies:
            pool.hold(connection, connection.tenant, 0)

    def began(self, connection: Holder, *, is_probe: bool) -> None:
        """Raises `Overloaded` if there is no room for another call."""
        if not (self.calls.fits(connection.tenant, 1) or is_probe or connection in self.calls.holders):
            raise _full(connection.tenant, f"{self.limits.connections:,} calls (--max-connections)")
        self._idle.pop(connection, None)
        self.calls.hold(connection, connection.tenant, 1)
        if connection.tenant:  # its first bytes came before anyone knew whose they were
            arrived = self.requests.held_by(connection)
            self.hold(connection, 0)
            self.hold(connection, arrived)

    def ended(self, connection: Holder) -> None:
        self.calls.hold(connection, connection.tenant, 0)
        self._idle[connection] = None

    def hold(self, connection: Holder, size: int) -> None:
        """Note what a connection has sent. Raises `Overloaded` if that is more, and there is no room."""
        pool, tenant = self.requests, connection.tenant if connection in self.calls.holders else None
        more = size - pool.held_by(connection)
        slack = pool.limit // 4 if size <= _SMALL_CALL_BYTES else 0
        if more > 0 and not pool.fits(tenant, more, slack):
            refusal = _full(tenant, f"{pool.limit:,} bytes of requests (--max-buffered-bytes)")
            laggards = _laggards(pool, connection, lambda other: other.sending_lag())
            while not pool.fits(tenant, more, slack):
                if not laggards:
                    raise refusal
                laggards.pop().refuse(refusal)
        pool.hold(connection, tenant, size)

    def blocked(self, connection: Holder, unread: int) -> None:
        """A reply has to wait for its reader. A large one is dropped if there is no room."""
        pool, tenant = self.replies, connection.tenant
        more = max(0, unread - pool.held_by(connection))
        if more > 4 * _SMALL_CALL_BYTES and not pool.fits(tenant, more):
            laggards = _laggards(pool, connection, lambda other: other.reading_lag())
            while not pool.fits(tenant, more):
                if not laggards:
                    connection.abort()
                    return
                laggards.pop().abort()
        pool.hold(connection, tenant, pool.held_by(connection) + more)

    def drop_laggards(self) -> None:
        """For the downloads that wait."""
        pool = self.replies
        for tenant, line in list(pool.lines.items()):
            laggards = _laggards(pool, next(iter(line)), lambda other: other.reading_lag()) if line else []
            while laggards and tenant in pool.lines:
                laggards.pop().abort()


def _laggards(pool: Pool[Holder], needy: Holder, lag: Callable[[Holder], float]) -> list[Holder]:
    """Those that must give way, the largest last. Another tenant's need not, if it is within its share."""
    rivals = [
        other
        for other in pool.holders
        if other is not needy and (other.tenant in (needy.tenant, None) or not pool.fits(other.tenant, 1))
    ]
    return sorted((other for other in rivals if lag(other) >= _LAG_SECONDS), key=pool.held_by)


def _full(tenant: str | None, limit: str) -> Overloaded:
    share = ", of which a tenant may have four fifths of what the others leave" if tenant else ""
    return Overloaded(f"this gateway is at its limit of {limit}{share}; try again")
