"""Defaults, current versions, pins and aliases, which a gateway remembers for a Redis that loses them."""

import asyncio
import secrets
from contextlib import suppress
from typing import Any

import orjson

from busload.errors import BusloadError
from busload.store import scripts
from busload.store.connection.multiplexed import MultiplexedConnection
from busload.store.registry import Registry, StoredRegistry, as_dict
from busload.wire.models import queue_name

_POLL_SECONDS = 1.0


class RegistryStore:
    """The registry, for a producer's event loop."""

    def __init__(self, connection: MultiplexedConnection) -> None:
        self._connection = connection
        self._remembered: StoredRegistry | None = None

    async def read(self) -> Registry:
        while True:
            stored = StoredRegistry(*await self._connection.call(scripts.MODELS, 0))
            if self._remembered is None:
                return Registry.decode(stored)
            if stored.epoch and stored.epoch == self._remembered.epoch:
                self._remembered = stored
                return Registry.decode(stored)
            epoch = await self._connection.call(scripts.RESTORE, _choices(self._remembered))
            self._remembered = self._remembered._replace(epoch=epoch)

    async def keep_choices(self) -> None:
        """Follow the registry until cancelled. From now on, a read first puts back what Redis has lost."""
        self._remembered = StoredRegistry()
        while True:
            with suppress(BusloadError):  # the connection logs an outage
                await self.read()
            await asyncio.sleep(_POLL_SECONDS)


def _choices(stored: StoredRegistry) -> dict[str, Any]:
    """The argument of lua/registry/restore.lua."""
    registry, ranks = Registry.decode(stored), as_dict(stored.default_ranks)
    defaults = {
        kind: {"name": registry.defaults.get(kind, False), "rank": float(ranks.get(kind, 0))}
        for kind in registry.defaults | ranks
    }
    models: dict[str, Any] = {}
    for queue, encoded in as_dict(stored.current).items():
        choice = orjson.loads(encoded)
        if version := registry.versions.get((queue, choice["fingerprint"])):
            models[queue] = {"choice": choice, "entry": version.model_dump_json(), "aliases": {}}
    for (kind, alias), name in registry.aliases.items():
        if model := models.get(queue_name(kind, name)):
            model["aliases"][queue_name(kind, alias)] = name
    return {"defaults": defaults, "models": models, "epoch": secrets.token_hex(8)}
