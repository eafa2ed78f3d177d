"""Which tenant an API key stands for."""

import asyncio
import logging
from contextlib import closing, suppress

from busload.errors import BusloadError
from busload.producers.gateway.data_folder import DataFolder
from busload.producers.gateway.http.payloads import wait_for_room
from busload.producers.session import Session
from busload.store.connection.blocking import Connection
from busload.store.tenants import KEY_PREFIX, Entry, Roster, key_hash, vacate
from busload.wire.tenants import DEFAULT_TENANT

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


class Keyring:
    """A gateway's own copy of the roster, so that a key is checked without asking Redis.

    The copy only ever gains: it outlasts an outage, and what Redis has lost is written back from it.
    `api_key` is the default tenant's. `listed` is a tenants file, which is applied once Redis first answers.
    """

    def __init__(
        self,
        session: Session,
        folder: DataFolder,
        api_key: str | None,
        listed: Roster | None,
        *,
        required: bool,
    ) -> None:
        self.required = required or folder.had_keys  # never goes back to False
        self._session = session
        self._folder = folder
        self._api_key_hash = api_key and key_hash(api_key.encode())
        self._listed = listed or Roster()
        self._roster: Roster | None = None  # until Redis has answered
        self._stamp: str | None = None  # of the roster in Redis, when it last held all that ours does
        self._sessions: dict[str, Session] = {}
        self._sharers: dict[str, str] = {}  # the tenant of each key's hash, if several tenants have keys

    async def follow(self) -> None:
        """Keep up with Redis until cancelled. While nothing changes, that is two small calls a second."""
        while True:
            try:
                with suppress(BusloadError):  # the session logs an outage
                    await self._sync()
                    await self._announce()
            except Exception:  # if this task ended, no key would ever be revoked again
                log.exception("could not read the tenants and keys")
            await asyncio.sleep(_POLL_SECONDS)

    async def session_for(self, authorization: bytes) -> Session:
        """The session of the caller's tenant. Raises if it has none, or if only Redis could say."""
        key = _key_in(authorization)
        # Hashes are compared, so that the time taken gives away nothing of a key, not even its length.
        digest = key_hash(key) if key else ""
        if self._roster is None:
            if digest == self._api_key_hash:
                return self._session
            if self.required and not (key.startswith(KEY_PREFIX.encode()) or digest in self._listed.keys):
                raise _wrong_key()
            await self._sync()
        if not self.required or digest == self._api_key_hash:
            return self._session_of(DEFAULT_TENANT)
        entry = self._roster and self._roster.keys.get(digest)
        if not entry or entry.revoked:
            raise _wrong_key()
        return self._session_of(entry.tenant)

    def sharer(self, authorization: bytes) -> str | None:
        """The tenant in whose share a call counts. None for a wrong key, or with nobody to share with."""
        return self._sharers.get(key_hash(_key_in(authorization))) if self._sharers else None

    def was_removed(self, tenant: str | None) -> bool:
        return bool(tenant and self._roster and self._roster.was_removed(tenant))

    def roster(self) -> Roster | None:
        """None until Redis has answered. Safe from any thread."""
        return self._roster

    def _session_of(self, name: str) -> Session:
        if name not in self._sessions:
            if not (tenant := self._roster and self._roster.get(name)):
                raise _wrong_key()
            self._sessions[name] = self._session.bound_to(tenant, room=wait_for_room)
        return self._sessions[name]

    async def _sync(self) -> None:
        store = self._session.roster
        while stored := await store.read(unless=self._stamp):
            if self._roster is None and any(map(stored.was_removed, self._listed.tenants)):
                await asyncio.to_thread(self._vacate_listed, stored)
            missing = self._first_entries(stored) if self._roster is None else stored.lacking(self._roster)
            # Ours comes first, so that a revocation holds even if Redis takes no writes.
            self._adopt(stored.with_entries(missing))
            if not missing:
                self._stamp = stored.stamp
                return
            if await store.write(stored, missing):
                log.info("wrote %d tenants and keys that Redis did not have", len(missing))

    async def _announce(self) -> None:
        fleet_id = await self._session.roster.announce(self._folder.owner.id, keyed=self.required)
        if fleet_id != self._folder.owner.id:
            await asyncio.to_thread(self._folder.remember_id, fleet_id)

    def _vacate_listed(self, stored: Roster) -> None:
        with closing(Connection(self._session.address)) as connection:
            for name in self._listed.tenants:
                vacate(connection, stored, name)

    def _first_entries(self, stored: Roster) -> list[Entry]:
        for digest, listed in self._listed.keys.items():
            known = stored.keys.get(digest, listed)
            if not listed.revoked and (known.revoked or known.tenant != listed.tenant):
                fate = "stays revoked" if known.revoked else f"stays with the tenant {known.tenant!r}"
                log.warning("the key %s %s, whatever the tenants file says; rewrite that", known.id, fate)
        return stored.applying(self._listed)

    def _adopt(self, roster: Roster) -> None:
        self._roster = roster
        self._sessions = {name: s for name, s in self._sessions.items() if s.tenant == roster.get(name)}
        tenants = {digest: key.tenant for digest, key in roster.keys.items() if not key.revoked}
        if self._api_key_hash:
            tenants[self._api_key_hash] = DEFAULT_TENANT
        self._sharers = tenants if len(set(tenants.values())) > 1 else {}
        if (roster.had_keys or roster.keys) and not self._folder.had_keys:
            self._folder.remember_keys()  # it blocks, once in the folder's life
        if roster.had_keys and not self.required:
            self.required = True
            log.info("API keys exist, so every call now needs one")


def _key_in(authorization: bytes) -> bytes:
    scheme, _, key = authorization.partition(b" ")
    return key.strip() if scheme.lower() == b"bearer" else b""


def _wrong_key() -> BusloadError:
    message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
    return BusloadError(message, code="invalid_api_key")
