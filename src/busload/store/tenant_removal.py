"""Freeing what a removed tenant held in Redis, so that nobody who gets its name inherits any of it."""

import time
from contextlib import suppress

from busload.errors import BusloadError
from busload.store import dead_letters, scripts
from busload.store.connection.blocking import Connection
from busload.wire.messages import decode_message
from busload.wire.results import FINAL_STATES

# A gateway hears of a removal within a second, and has stopped the tenant's batches within another.
NOTICE_MS = 3000
_COUNTS = (*FINAL_STATES, "prompt_tokens", "completion_tokens", "cached_tokens")


def clear(connection: Connection, tenant: str, removed_ms_ago: int) -> None:
    """Cancel its requests, and drop its results, dead letters and limits' state. Safe to repeat."""
    time.sleep(max(0, NOTICE_MS - max(0, removed_ms_ago)) / 1000)
    step = {"tenant": tenant, "counts": _COUNTS}
    while (cursor := connection.run(scripts.CLEAR_TENANT, step)) is not None:
        if cursor:
            step["cursor"] = cursor.decode()
    dead_letters.remove(
        connection, [each for each in dead_letters.read(connection) if _sender(each) == tenant]
    )


def retire_usage(connection: Connection, tenant: str) -> None:
    """It is kept for the operator, under a name that no tenant can have."""
    connection.run(scripts.RETIRE_USAGE, {"tenant": tenant, "to": f"{tenant} (removed)"})


def _sender(letter: dead_letters.DeadLetter) -> str | None:
    with suppress(BusloadError):
        return decode_message(letter.message).tenant
    return None
