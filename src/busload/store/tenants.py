"""The roster: every tenant, and the hashes of their API keys.

Nothing is ever deleted from it. A removed tenant and a revoked key stay, marked so, which lets two copies be
merged in any order: a gateway can put back what Redis has lost, and never bring a revoked key back to life.
"""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from busload.errors import ConfigurationError
from busload.store import fleet, keys, scripts, tenant_removal
from busload.store.connection.blocking import Connection
from busload.store.connection.multiplexed import MultiplexedConnection
from busload.store.scripts import Words, milliseconds, transaction
from busload.wire.tenants import DEFAULT_TENANT, Tenant

KEY_PREFIX = "busload_"
_KEY_ID_CHARS = 12
_READ_STAMP = "GET", keys.ROSTER_STAMP
_READ_ROSTER = _READ_STAMP, ("TIME",), ("HVALS", keys.TENANTS), ("HVALS", keys.API_KEYS)


class TenantEntry(Tenant):
    v: int = 1
    updated: int = 0  # in milliseconds on Redis's clock; of two copies, the later one holds
    removed: bool = False
    generation: int = 0  # when the last tenant of this name was removed, which tells the two apart


class KeyEntry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore")

    v: int = 1
    sha256: str
    tenant: str
    created: int = 0
    revoked: bool = False

    @property
    def id(self) -> str:
        return self.sha256[:_KEY_ID_CHARS]


Entry = TenantEntry | KeyEntry
E = TypeVar("E", TenantEntry, KeyEntry)


def key_hash(key: bytes) -> str:
    """A key is 192 random bits, so a fast hash with no salt gives nothing away."""
    return hashlib.sha256(key).hexdigest()


@dataclass(frozen=True)
class Roster:
    """The roster at one moment. The methods that change it only return the entries to write."""

    tenants: dict[str, TenantEntry] = field(default_factory=dict)
    keys: dict[str, KeyEntry] = field(default_factory=dict)  # by hash
    stamp: str | None = None  # new with each write; None if this was not read from Redis
    read_at: int = 0
    had_keys: bool = False  # when it was read, counting those that this release cannot read

    @classmethod
    def decode(cls, reply: Any) -> Self:
        stamp, time, tenants, keys = reply
        return cls(
            {tenant.name: tenant for tenant in _readable(TenantEntry, tenants)},
            {key.sha256: key for key in _readable(KeyEntry, keys)},
            (stamp or b"").decode(),
            milliseconds(time),
            had_keys=bool(keys),
        )

    @classmethod
    def read(cls, connection: Connection) -> Self:
        return cls.decode(connection.query(*_READ_ROSTER))

    def get(self, name: str) -> Tenant | None:
        """A tenant that has not been removed. The default one always exists."""
        if (entry := self.tenants.get(name)) and not entry.removed:
            return entry
        return Tenant(name=name) if name == DEFAULT_TENANT else None

    def find(self, name: str) -> Tenant:
        if tenant := self.get(name):
            return tenant
        raise ConfigurationError(f"there is no tenant named {name!r}; `busload tenants set` makes one")

    def was_removed(self, name: str) -> bool:
        """False of a tenant that is merely unknown, as after a loss of data."""
        return name in self.tenants and self.get(name) is None

    def setting(self, tenant: Tenant) -> list[Entry]:
        return [self._entry(tenant, removed=False)]

    def removing(self, name: str) -> list[Entry]:
        if not self.get(name):
            raise ConfigurationError(f"there is no tenant named {name!r}; `busload tenants list` shows them")
        keys = (key for key in self.keys.values() if key.tenant == name)
        return [self._entry(Tenant(name=name), removed=True), *self.revoking(keys)]

    def revoking(self, keys: Iterable[KeyEntry]) -> list[Entry]:
        return [key.model_copy(update={"revoked": True}) for key in keys if not key.revoked]

    def lacking(self, other: "Roster") -> list[Entry]:
        """What another copy knows and this one does not."""
        entries: list[Entry] = []
        for name, tenant in other.tenants.items():
            if name not in self.tenants or self.tenants[name].updated < tenant.updated:
                entries.append(tenant)
        for digest, key in other.keys.items():
            if digest not in self.keys or (key.revoked and not self.keys[digest].revoked):
                entries.append(key)
        return entries

    def applying(self, listed: "Roster") -> list[Entry]:
        """What a tenants file changes: its settings replace these, and its keys are merged with these."""
        entries = self.lacking(Roster(keys=listed.keys))
        for name, tenant in listed.tenants.items():
            if (stored := self.get(name)) is None or stored.settings() != tenant.settings():
                entries += self.setting(tenant)
        return entries

    def with_entries(self, entries: list[Entry]) -> Self:
        tenants = {entry.name: entry for entry in entries if isinstance(entry, TenantEntry)}
        keys = {entry.sha256: entry for entry in entries if isinstance(entry, KeyEntry)}
        return replace(self, tenants=self.tenants | tenants, keys=self.keys | keys)

    def _entry(self, tenant: Tenant, *, removed: bool) -> TenantEntry:
        earlier = self.tenants.get(tenant.name) or TenantEntry(name=tenant.name)
        return TenantEntry(
            **tenant.settings(),
            updated=max(self.read_at, earlier.updated + 1),
            removed=removed,
            generation=earlier.updated if self.was_removed(tenant.name) else earlier.generation,
        )


def change(connection: Connection, changes: Callable[[Roster], list[Entry]]) -> None:
    """Write what `changes` makes of the roster. If someone else writes first, it is asked again."""
    while True:
        roster = Roster.read(connection)
        if connection.run(scripts.COMMIT, [_write(roster, changes(roster))])[0]:
            return


def set_tenant(connection: Connection, name: str, **settings: Any) -> None:
    """Make a tenant, or change the given settings of one. Raises `ValidationError`."""

    def changes(roster: Roster) -> list[Entry]:
        before = roster.get(name) or Tenant(name=name)
        tenant = Tenant.model_validate(before.settings() | settings)
        vacate(connection, roster, name)
        return roster.setting(tenant)

    change(connection, changes)


def remove_tenant(connection: Connection, name: str) -> None:
    """Revoke its keys and free what it holds in Redis. Repeating it finishes one that was interrupted."""
    change(connection, lambda roster: [] if roster.was_removed(name) else roster.removing(name))
    _clear(connection, Roster.read(connection), name)


def vacate(connection: Connection, roster: Roster, name: str) -> None:
    """Before a name is given out, leave nothing under it of a tenant that was removed."""
    if roster.was_removed(name):
        _clear(connection, roster, name)
        tenant_removal.retire_usage(connection, name)


def _clear(connection: Connection, roster: Roster, name: str) -> None:
    if roster.was_removed(name):
        tenant_removal.clear(connection, name, roster.read_at - roster.tenants[name].updated)


def create_key(connection: Connection, tenant: str) -> str:
    """A new key. Only its hash is stored, so it can never be shown again."""
    key = KEY_PREFIX + secrets.token_hex(24)

    def changes(roster: Roster) -> list[Entry]:
        owner = roster.find(tenant).name
        return [KeyEntry(sha256=key_hash(key.encode()), tenant=owner, created=roster.read_at // 1000)]

    change(connection, changes)
    return key


class RosterStore:
    """The roster, for a producer's event loop."""

    def __init__(self, connection: MultiplexedConnection) -> None:
        self._connection = connection

    async def tenant(self, name: str) -> Tenant | None:
        """One tenant's settings, or None if Redis has never heard of it."""
        [entry] = await self._connection.query(("HGET", keys.TENANTS, name))
        return next(_readable(TenantEntry, [entry]), None) if entry else None

    async def read(self, unless: str | None) -> Roster | None:
        """The roster, or None if it still has this stamp."""
        [stamp] = await self._connection.query(_READ_STAMP)
        if (stamp or b"").decode() == unless:
            return None
        return Roster.decode(await self._connection.query(*_READ_ROSTER))

    async def write(self, roster: Roster, entries: list[Entry]) -> bool:
        """False, with nothing written, if `roster` is out of date."""
        return bool(await self._connection.call(scripts.COMMIT, _write(roster, entries)))

    async def announce(self, fleet_id: str, *, keyed: bool) -> str:
        return await fleet.announce(self._connection, fleet_id, keyed=keyed)


def _write(roster: Roster, entries: list[Entry]) -> dict[str, Any]:
    commands: list[Words] = [("SET", keys.ROSTER_STAMP, secrets.token_hex(8))]
    for entry in entries:
        place = (
            (keys.TENANTS, entry.name) if isinstance(entry, TenantEntry) else (keys.API_KEYS, entry.sha256)
        )
        commands.append(("HSET", *place, entry.model_dump_json(exclude_none=True)))
    return transaction(*commands, expect=[(_READ_STAMP, roster.stamp or None)])


def _readable(shape: type[E], entries: list[bytes]) -> Iterator[E]:
    """A later release may have written an entry that this one must skip."""
    for entry in entries:
        with suppress(ValidationError):
            yield shape.model_validate_json(entry)
