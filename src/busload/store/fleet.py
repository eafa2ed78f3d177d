"""What holds for a fleet as a whole: its id, and whether its callers need API keys."""

from busload.store import keys
from busload.store.connection.blocking import Connection
from busload.store.connection.multiplexed import MultiplexedConnection

_KEYED_MS = 10_000


def read_id(connection: Connection) -> str | None:
    """None until a gateway has announced one."""
    [fleet_id] = connection.query(("GET", keys.FLEET))
    return fleet_id.decode() if fleet_id else None


def has_keys(connection: Connection) -> bool:
    """Counting one that only a running gateway knows."""
    [keyed] = connection.query(("EXISTS", keys.API_KEYS, keys.KEYS_REQUIRED))
    return bool(keyed)


async def announce(connection: MultiplexedConnection, fleet_id: str, *, keyed: bool) -> str:
    """A gateway's word, every few seconds. Returns the fleet's id: this one, unless it had another."""
    requirement = [("SET", keys.KEYS_REQUIRED, 1, "PX", _KEYED_MS)] if keyed else []
    *_, stored = await connection.query(*requirement, ("SETNX", keys.FLEET, fleet_id), ("GET", keys.FLEET))
    return str(stored.decode())
