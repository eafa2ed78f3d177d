"""What each tenant has used of each model: by day of Redis's clock in UTC, and in all. Scripts count it."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, timedelta

from pydantic import BaseModel

from busload.store import keys
from busload.store.connection.blocking import Connection
from busload.store.connection.multiplexed import MultiplexedConnection
from busload.store.scripts import as_dict
from busload.store.tenants import Roster
from busload.wire.models import kind_of_queue, name_of_queue
from busload.wire.results import FINAL_STATES
from busload.wire.tenants import UNLISTED, USAGE_DAYS

_EPOCH = date(1970, 1, 1)

Totals = dict[tuple[str, str], Counter[str]]


class DailyUsage(BaseModel):
    """One tenant's requests to one model that ended on one day."""

    tenant: str
    model: str
    kind: str
    day: date
    requests: int  # the sum of the next four
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    expired: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0  # those of the prompt tokens that came from the cache


def read_usage(
    connection: Connection, tenant: str | None = None, since: date | None = None, until: date | None = None
) -> list[DailyUsage]:
    """Of one tenant or of all, by day, tenant and model."""
    days = _days(since, until)
    members = (connection.query(("SMEMBERS", f"{keys.USAGE}{day}"))[0] for day in days)
    places = [
        (day, name)
        for day, names in zip(days, members, strict=True)
        for name in sorted(map(bytes.decode, names))
        if tenant in (None, name)
    ]
    replies = connection.pipeline([_read_day(day, name) for day, name in places])
    return [row for place, reply in zip(places, replies, strict=True) for row in _rows(*place, reply)]


async def fetch_usage(
    connection: MultiplexedConnection, tenant: str, since: date | None = None, until: date | None = None
) -> list[DailyUsage]:
    """`read_usage` of one tenant, for a producer's event loop."""
    days = _days(since, until)
    replies = await asyncio.gather(*(connection.call_plain(_read_day(day, tenant)) for day in days))
    return [row for day, reply in zip(days, replies, strict=True) for row in _rows(day, tenant, reply)]


def read_totals(connection: Connection, queues: Sequence[str]) -> Totals:
    """By queue and tenant, the same counts since the model was registered. They only rise.

    So that they stay few, only the roster's tenants have their own, and all other names share `UNLISTED`.
    """
    roster = Roster.read(connection)
    totals: Totals = {}
    replies = connection.pipeline([("HGETALL", keys.queue_key(queue, "usage")) for queue in queues])
    for queue, reply in zip(queues, replies, strict=True):
        for tenant, counts in _grouped(reply):
            if tenant == UNLISTED or roster.get(tenant):
                totals[queue, tenant] = Counter(counts)
    return totals


def _days(since: date | None, until: date | None) -> range:
    # A day more at each end, since Redis's clock may be on the other side of midnight.
    today = (datetime.now(UTC).date() - _EPOCH).days
    first = max(today - USAGE_DAYS - 1, ((since or _EPOCH) - _EPOCH).days)
    last = min(today + 1, ((until or date.max) - _EPOCH).days)
    return range(first, last + 1)


def _read_day(day: int, tenant: str) -> tuple[str, str]:
    return "HGETALL", f"{keys.USAGE}{day}:{tenant}"


def _grouped(fields: list[bytes]) -> list[tuple[str, dict[str, int]]]:
    """A hash whose fields are "WHAT:GROUP", as each group's counts."""
    groups: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for field, amount in as_dict(fields).items():
        what, _, group = field.decode().partition(":")
        groups[group][what] = int(amount)
    return sorted(groups.items())


def _rows(day: int, tenant: str, fields: list[bytes]) -> Iterator[DailyUsage]:
    for queue, counts in _grouped(fields):
        yield DailyUsage(
            tenant=tenant,
            model=name_of_queue(queue),
            kind=kind_of_queue(queue),
            day=_EPOCH + timedelta(day),
            requests=sum(counts.get(state, 0) for state in FINAL_STATES),
            **counts,
        )
