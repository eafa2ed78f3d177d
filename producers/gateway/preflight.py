"""What a gateway checks of Redis, which may be away when it starts."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from busload.errors import ConfigurationError, RedisUnavailable
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.connection.fitness import require_durability

_RETRY_SECONDS = 0.2


@contextmanager
def checked_redis(address: Address, stop: Callable[[], None], *, allow_eviction: bool) -> Iterator[None]:
    """Refuse a Redis that may evict, or is not migrated: at once, or by calling `stop` when it answers."""
    refusals: list[ConfigurationError] = []

    def was_checked() -> bool:
        try:
            with closing(Connection(address, timeout=1.0)) as connection:
                require_durability(connection.info(), allow_eviction=allow_eviction)
                _refuse_an_old_store(connection)
        except RedisUnavailable:
            return False
        return True

    def check_later() -> None:
        try:
            while not was_checked():
                time.sleep(_RETRY_SECONDS)
        except ConfigurationError as refusal:
            refusals.append(refusal)
            stop()

    if not was_checked():
        threading.Thread(target=check_later, name="preflight", daemon=True).start()
    yield
    if refusals:
        raise refusals[0]


def _refuse_an_old_store(connection: Connection) -> None:
    try:
        connection.query()
    except ConfigurationError as error:
        # Any other fault may be mended while the gateway runs, and /ready tells of it meanwhile.
        if error.code == "old_store":
            raise
