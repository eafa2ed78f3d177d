"""Freeing what a removed tenant held in Redis, so that nobody who gets its name inherits any of it."""

import math
import time
from contextlib import suppress
from typing import Any

from busload.errors import BusloadError
from busload.store import dead_letters, keys, scripts
from busload.store.catalog.storage import read_catalog
from busload.store.connection.blocking import Connection
from busload.store.scripts import as_dict, milliseconds, transaction
from busload.store.upkeep import purge
from busload.wire.lanes import LANES
from busload.wire.messages import decode_message
from busload.wire.results import FINAL_STATES
from busload.wire.tenants import USAGE_DAYS

# A gateway hears of a removal within a second, and has stopped the tenant's batches within another.
NOTICE_MS = 3000
_COUNTS = (*FINAL_STATES, "prompt_tokens", "completion_tokens", "cached_tokens")
_DAY_MS = 86_400_000


def clear(connection: Connection, tenant: str, removed_ms_ago: int) -> None:
    """Cancel its requests, and drop its results, dead letters and limits' state. Safe to repeat."""
    time.sleep(max(0, NOTICE_MS - max(0, removed_ms_ago)) / 1000)
    models = read_catalog(connection).models.values()
    for model in models:  # its stock messages lie in the default tenant's lines until they are sorted
        while not connection.run(
            scripts.SORT, {"queue": model.queue, "ttl": math.ceil(model.result_ttl * 1000)}
        ):
            pass
    purge(connection, tenant=tenant)
    connection.query(("DEL", keys.ALLOWANCE + tenant))
    for model in models:
        totals = "HDEL", keys.queue_key(model.queue, "usage"), *(f"{what}:{tenant}" for what in _COUNTS)
        connection.query(totals)
        connection.run(scripts.QUERY, [_leave_shares(model.queue, lane, tenant) for lane in LANES])
    letters = [letter for letter in dead_letters.read(connection) if _sender(letter) == tenant]
    dead_letters.remove(connection, letters)


def retire_usage(connection: Connection, tenant: str) -> None:
    """Keep it for the operator, under a name that no tenant can have."""
    time_reply, entry = connection.query(("TIME",), ("HGET", keys.TENANTS, tenant))
    today, retired = milliseconds(time_reply) // _DAY_MS, f"{tenant} (removed)"
    for day in range(today - USAGE_DAYS, today + 1):
        index = f"{keys.USAGE}{day}"
        old, new = f"{index}:{tenant}", f"{index}:{retired}"
        if counts := as_dict(connection.query(("HGETALL", old))[0]):
            move = transaction(
                *(("HINCRBY", new, field.decode(), count.decode()) for field, count in counts.items()),
                ("PEXPIREAT", new, (day + USAGE_DAYS + 1) * _DAY_MS),
                ("SADD", index, retired),
                ("SREM", index, tenant),
                # Unless its name is in use again, or someone else has moved this.
                expect=[(("HGET", keys.TENANTS, tenant), entry and entry.decode()), (("DEL", old), 1)],
            )
            connection.run(scripts.QUERY, [move])


def _leave_shares(queue: str, lane: int, tenant: str) -> dict[str, Any]:
    """Unless a request has come since, for no claim looks at a line whose tenant has no share."""
    is_empty = ("EXISTS", keys.line_key(queue, lane, tenant)), 0
    return transaction(("ZREM", keys.shares_key(queue, lane), tenant), expect=[is_empty])


def _sender(letter: dead_letters.DeadLetter) -> str | None:
    with suppress(BusloadError):
        return decode_message(letter.message).tenant
    return None
