"""A worker's standing in one queue: its entry in the registry, and its lease."""

import secrets
from contextlib import suppress
from typing import Any

from busload.errors import BusloadError
from busload.settings import WorkerSettings
from busload.store import registry
from busload.store.claims import Claim, Renewal
from busload.store.connection.blocking import Connection
from busload.store.connection.outages import MemoryWatch
from busload.store.leases import Lease
from busload.wire.models import ModelInfo
from busload.workers.runtime.lifecycle.heartbeat import lease_seconds
from busload.workers.runtime.lifecycle.registration import Registration


class Membership:
    """A worker has one for its model and one for each adapter. To Redis, each is a worker of that name."""

    def __init__(
        self,
        settings: WorkerSettings,
        node: str,
        name: str,
        base: str | None,
        connection: Connection,
        heartbeats_connection: Connection,
        memory: MemoryWatch,
    ) -> None:
        self.registration = Registration(settings, name, connection, memory, base)
        self._settings, self._node = settings, node
        self._owner = secrets.token_hex(8)
        self._lease, self._heartbeats_lease = self.lease_on(connection), self.lease_on(heartbeats_connection)

    @property
    def model(self) -> ModelInfo:
        return self.registration.model

    def lease_on(self, connection: Connection) -> Lease:
        seconds, ttl = lease_seconds(self._settings.lease), self._settings.result_ttl
        return Lease(connection, self.model.queue, self._owner, seconds, ttl, self._node)

    def renew(self, worker: dict[str, Any], uptime: float, recent: dict[str, int]) -> Renewal:
        if self.model.fingerprint:
            worker = {**worker, "fingerprint": self.model.fingerprint}
        renewal = self._heartbeats_lease.renew(worker, uptime, recent)
        self.registration.refresh(lost=not renewal.registered)
        self.registration.note_current(renewal.current)
        return renewal

    def leave(self, load_error: BusloadError | None, suspects: list[Claim] | None) -> None:
        """`suspects` stay under the lease, so that the death is counted. With None, everything does."""
        with suppress(BusloadError):
            if load_error:
                registry.take_back(self._lease.connection, self.model, self._owner, load_error)
            if suspects is not None:
                self._lease.reconcile(suspects, leaving=True)
