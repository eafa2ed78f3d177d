"""The migration of a store of format 1 or 2, in place."""

import time
from contextlib import suppress

from busload.errors import ConfigurationError
from busload.store import keys
from busload.store.connection.blocking import Connection
from busload.store.migration import OLD_KEYS, old_keys
from busload.store.migration.records import ADMITTED, convert_message
from busload.store.migration.registry import convert_registry
from busload.store.migration.requests import Requests
from busload.store.migration.steps import MIGRATING, Step, scan
from busload.store.scripts import Script, as_dict
from busload.wire.tenants import DEFAULT_TENANT

_BEGIN = Script(
    "begin",
    package=__package__,
    replicated=True,
    MIGRATING=MIGRATING,
    ASIDE=old_keys.aside(""),
    SET_ASIDE=(old_keys.MODELS, old_keys.DELAYED, keys.DEAD),
    FENCE=old_keys.FENCE,
    HELD=old_keys.HELD,
    # No key can stop a claim of format 1. But such a worker exits, before it claims, if Celery cannot listen.
    FENCED=(old_keys.WORKERS, old_keys.DEADLINES, old_keys.DELAYED, old_keys.PRIVATE_QUEUE),
)


def migrate(connection: Connection, wait: float = 0, *, force: bool = False) -> bool:
    """False if there was nothing to convert. It waits so many seconds for old workers to go.

    With `force`, only their leases count, and not their connections.
    """
    if not _is_old(connection):
        return False
    _begin(connection, wait, force)
    try:
        numbered = connection.call("ZRANGE", old_keys.TENANT_NUMBERS, 0, -1)
        tenants = [name.decode() for name in numbered]
        convert_registry(connection, tenants)
        requests = Requests(connection, [DEFAULT_TENANT, *tenants])
        requests.convert_lists()
        requests.convert_unlisted()
        _convert_dead_letters(connection)
        _finish(connection)
    except ConfigurationError:
        if _marker(connection) != keys.THIS_FORMAT:  # or else another migration has finished first
            raise
    return True


def _marker(connection: Connection) -> str | None:
    [marker] = connection.call("MGET", keys.FORMAT)
    return marker.decode() if marker else None


def _is_old(connection: Connection) -> bool:
    if marker := _marker(connection):
        if marker != MIGRATING:
            connection.query()  # which raises for a later release's
        return marker == MIGRATING
    # Results outlive the removal of their models.
    return bool(connection.call("EXISTS", keys.FORMAT, *OLD_KEYS)) or any(
        scan(connection, f"{keys.RECORD}*", "hash")
    )


def _begin(connection: Connection, wait: float, force: bool) -> None:
    give_up_at = time.monotonic() + wait
    while obstacles := connection.run(_BEGIN, {"force": force}):
        if time.monotonic() >= give_up_at:
            raise ConfigurationError(_explain(connection, *obstacles), code="old_workers")
        time.sleep(0.2)


def _explain(connection: Connection, leases: int, channels: list[bytes]) -> str:
    if leases:
        return (
            f"{leases} worker(s) of an earlier release hold a lease on Redis at {connection.address}; "
            "stop them, and run `busload migrate` again. A killed worker's lease ends within its --lease"
        )
    queue = min(channels).decode(errors="replace").removeprefix(keys.WORK)
    return (
        f"a worker of {queue!r} is still connected to Redis at {connection.address}, and may be frozen; "
        "kill it, and run `busload migrate` again. If it serves another database, or its machine is gone, "
        "run `busload migrate --force`"
    )


def _convert_dead_letters(connection: Connection) -> None:
    """Each keeps its entry, from which its time and the id of its retry come."""
    old = old_keys.aside(keys.DEAD)
    while oldest := connection.call("XRANGE", old, "-", "+", "COUNT", 1):
        [(entry, pairs)] = oldest
        letter = as_dict(pairs)
        if ADMITTED.match(letter[b"message"]):
            # It may be here for being unreadable.
            with suppress(ValueError, TypeError, KeyError, AttributeError):
                letter[b"message"] = convert_message(letter[b"message"], "")
        words = [word for field in letter.items() for word in field]
        step = Step(expect=[(("XDEL", old, entry.decode()), 1)])
        step.run = [("XADD", keys.DEAD, entry, *words), ("INCRBY", keys.DEAD_BYTES, len(letter[b"message"]))]
        step.take(connection)


def _finish(connection: Connection) -> None:
    for found in scan(connection, "busload:*"):
        if leftovers := [key for key in found if key.startswith(old_keys.LEFTOVERS)]:
            Step(run=[("UNLINK", *leftovers)]).take(connection)
    unlink = "UNLINK", old_keys.TENANT_NUMBERS
    Step(run=[unlink, ("SET", keys.FORMAT, keys.THIS_FORMAT)]).take(connection)
