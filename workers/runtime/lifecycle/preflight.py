"""What a worker checks of Redis before it starts."""

import time

from busload.errors import RedisUnavailable
from busload.store.connection.blocking import Connection
from busload.store.connection.fitness import require_durability

_PATIENCE_SECONDS = 3.0
_A_LONG_TIME = 10**8


def check_redis(connection: Connection, *, allow_eviction: bool = False) -> float:
    """Raise if Redis cannot be used, or may evict requests. Returns its uptime in seconds."""
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            connection.query()  # a script, which checks the store's format
            info = connection.info()
            break
        except RedisUnavailable:
            if time.monotonic() > give_up:
                raise
            time.sleep(0.1)
    require_durability(info, allow_eviction=allow_eviction)
    return int(info.get("uptime_in_seconds", _A_LONG_TIME)) + 1
