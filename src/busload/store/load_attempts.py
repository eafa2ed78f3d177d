"""Who has begun to load a model and not finished, so that a load which kills its process can be told."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from busload.errors import BusloadError
from busload.store import keys
from busload.store.leases import Lease
from busload.store.workers import Workers

_MEMORY_SECONDS = 600


@contextmanager
def attempt(lease: Lease, queue: str) -> Iterator[None]:
    """A load that ends in any way, and leaves its process alive, clears the model's record."""
    key = keys.queue_key(queue, "loaders")
    with suppress(BusloadError):
        lease.connection.query(("SADD", key, lease.owner), ("EXPIRE", key, _MEMORY_SECONDS))
    try:
        yield
    finally:
        forget(lease, queue)


def deaths(lease: Lease, queue: str) -> int:
    """How many workers in a row have gone while they loaded it."""
    with suppress(BusloadError):
        [loaders] = lease.connection.query(("SMEMBERS", keys.queue_key(queue, "loaders")))
        workers = Workers.read(lease.connection).live(queue) if loaders else []
        return len(set(loaders) - {worker.owner.encode() for worker in workers if not worker.is_silent})
    return 0


def forget(lease: Lease, queue: str) -> None:
    with suppress(BusloadError):
        lease.connection.query(("DEL", keys.queue_key(queue, "loaders")))
