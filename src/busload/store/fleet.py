"""What holds for a fleet as a whole: its id, and whether its callers need API keys."""

from busload.store import scripts
from busload.store.connection.blocking import Connection
from busload.store.connection.multiplexed import MultiplexedConnection


def read_id(connection: Connection) -> str | None:
    """None until a gateway has announced one."""
    [(fleet_id, _)] = connection.run(scripts.FLEET, [{}])
    return fleet_id.decode() if fleet_id else None


def has_keys(connection: Connection) -> bool:
    """Counting one that only a running gateway knows."""
    [(_, keyed)] = connection.run(scripts.FLEET, [{}])
    return bool(keyed)


async def announce(connection: MultiplexedConnection, fleet_id: str, *, keyed: bool) -> str:
    """A gateway's word, every few seconds. Returns the fleet's id: this one, unless it had another."""
    stored, _ = await connection.call(scripts.FLEET, {"id": fleet_id, "keyed": keyed})
    return str(stored.decode())
