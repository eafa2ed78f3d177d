"""Reading the catalog, and writing an edit of it by compare-and-set."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from busload.errors import BusloadError
from busload.kinds import KINDS
from busload.store import keys, scripts
from busload.store.catalog import edits
from busload.store.catalog.entries import Catalog, Entry
from busload.store.connection.blocking import Connection
from busload.store.connection.multiplexed import MultiplexedConnection
from busload.store.scripts import Script, Words, as_dict, milliseconds, transaction
from busload.wire.models import kind_of_queue
from busload.wire.tenants import DEFAULT_TENANT

# After an outage or a loss of data, workers have this long to show that they are still there.
COME_BACK_MS = 10_000
_POLL_SECONDS = 1.0
_READ_GENERATION = "HGET", keys.CATALOG, keys.GENERATION


@dataclass(frozen=True)
class _Reading:
    catalog: Catalog
    stored: dict[str, bytes]  # by queue, each entry as it was read

    @staticmethod
    def commands(queues: Sequence[str] | None) -> list[Words]:
        entries = ("HGETALL", keys.CATALOG) if queues is None else ("HMGET", keys.CATALOG, *queues)
        return [("TIME",), _READ_GENERATION, entries]

    @classmethod
    def decode(cls, replies: list[Any], queues: Sequence[str] | None) -> Self:
        clock, generation, fields = replies
        if queues is None:
            stored = {queue.decode(): entry for queue, entry in as_dict(fields).items()}
            stored.pop(keys.GENERATION, None)
        else:
            stored = {queue: entry for queue, entry in zip(queues, fields, strict=True) if entry}
        # A later release may have entered a kind that this one must skip.
        entries = {queue: _parse(entry) for queue, entry in stored.items() if kind_of_queue(queue) in KINDS}
        return cls(Catalog(entries, (generation or b"").decode(), milliseconds(clock)), stored)

    def replacing_with(self, edited: Catalog) -> dict[str, Any] | None:
        """The transaction that writes the entries that differ, unless someone else has. None if none does."""
        changed = {q: entry for q, entry in edited.entries.items() if entry != self.catalog.entry(q)}
        commands: list[Words] = [("HSET", keys.CATALOG, keys.GENERATION, secrets.token_hex(8))]
        for queue, entry in changed.items():
            commands.append(("HSET", keys.CATALOG, queue, entry.model_dump_json(exclude_defaults=True)))
            commands.append(("PUBLISH", keys.WORK + queue, DEFAULT_TENANT))
            commands += _reminders(queue, self.catalog.entry(queue), entry, self.catalog.now)
        expected = [
            (("HGET", keys.CATALOG, queue), self.stored[queue].decode() if queue in self.stored else None)
            for queue in changed
        ]
        return transaction(*commands, expect=expected) if changed else None


@lru_cache(maxsize=8192)
def _parse(stored: bytes) -> Entry:
    return Entry.model_validate_json(stored)


def _reminders(queue: str, before: Entry, after: Entry, now: int) -> Iterator[Words]:
    """When `upkeep` should see whether each of a name's queues is still wanted."""
    for fingerprint, version in after.versions.items():
        is_new = fingerprint not in before.versions
        if fingerprint and (is_new or fingerprint == before.current != after.current):
            at = now + math.ceil(version.version_wait * 1000)
            yield "ZADD", keys.QUEUES, at, keys.version_queue(queue, fingerprint)
    if before.versions and not after.versions:  # in case whoever removes it is interrupted
        yield "ZADD", keys.QUEUES, now + COME_BACK_MS, queue


def read_catalog(connection: Connection, queues: Sequence[str] | None = None) -> Catalog:
    """All of it, or only the entries of these queues."""
    return _Reading.decode(connection.query(*_Reading.commands(queues)), queues).catalog


def refreshed(connection: Connection, catalog: Catalog) -> Catalog:
    """All of it, which is read again only if it has changed."""
    [generation] = connection.query(_READ_GENERATION)
    return catalog if (generation or b"").decode() == catalog.generation else read_catalog(connection)


def edit_catalog(
    connection: Connection,
    edit: Callable[[Catalog], Catalog],
    queues: Sequence[str] | None = None,
    *,
    script: Script = scripts.COMMIT,
) -> Catalog:
    """Write what `edit` makes of the catalog, and return that.

    If someone else writes first, it is asked again. With `scripts.QUERY`, it does not wait for replicas.
    """
    while True:
        reading = _Reading.decode(connection.query(*_Reading.commands(queues)), queues)
        edited = edit(reading.catalog)
        if queues is not None and not edited.entries.keys() <= set(queues):
            queues = list({*queues, *edited.entries})  # an entry must be read before it is replaced
            continue
        change = reading.replacing_with(edited)
        if not change or connection.run(script, [change])[0] is not None:
            return edited


class CatalogCopy:
    """A producer's copy of the whole catalog. To learn that it is still fresh costs one small read."""

    def __init__(self, connection: MultiplexedConnection) -> None:
        self.latest = Catalog()
        self._connection = connection
        self._restores = False
        self._reading = asyncio.Lock()
        self._read_at = -math.inf  # when the last read began

    async def refresh(self) -> Catalog:
        [generation] = await self._connection.query(_READ_GENERATION)
        if (generation or b"").decode() != self.latest.generation:
            noticed = time.monotonic()
            async with self._reading:
                if self._read_at <= noticed:  # or else another caller's read will do
                    began = time.monotonic()
                    self.latest, self._read_at = await self._read(), began
        return self.latest

    async def keep_restoring(self) -> None:
        """Follow the catalog until cancelled. From now on, a read first puts back what Redis has lost."""
        self._restores = True
        while True:
            with suppress(BusloadError):  # the connection logs an outage
                await self.refresh()
            await asyncio.sleep(_POLL_SECONDS)

    async def _read(self) -> Catalog:
        memory = self.latest if self._restores else Catalog()
        while True:
            reading = _Reading.decode(await self._connection.query(*_Reading.commands(None)), None)
            restored = edits.restore(reading.catalog, memory, COME_BACK_MS)
            if restored is reading.catalog:
                return restored
            await self._connection.call(scripts.QUERY, reading.replacing_with(restored))
