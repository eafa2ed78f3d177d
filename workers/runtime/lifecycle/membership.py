"""A worker's standing in the fleet: its lease, what it says of itself, and its part in the upkeep."""

import math
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from busload.errors import BusloadError
from busload.settings import WorkerSettings
from busload.store import keys, upkeep
from busload.store.claims import Claim, Renewal
from busload.store.connection.blocking import Connection
from busload.store.connection.outages import MemoryWatch
from busload.store.leases import Lease
from busload.workers.runtime.lifecycle.heartbeat import lease_seconds, renewal_interval
from busload.workers.runtime.lifecycle.registration import Registration
from busload.workers.runtime.progress import Progress


class Membership:
    def __init__(
        self, settings: WorkerSettings, node: str, uptime: float, connect: Callable[[], Connection]
    ) -> None:
        """`uptime` is Redis's."""
        self._settings, self._node, self._uptime, self._connect = settings, node, uptime, connect
        self._owner = secrets.token_hex(8)
        self.lease, self._heartbeats_lease = self.new_lease(), self.new_lease()
        self._memory = MemoryWatch(self.lease.connection)

    def new_lease(self) -> Lease:
        """On a connection of its own, for one thread."""
        seconds = lease_seconds(self._settings.lease)
        return Lease(self._connect(), self._owner, seconds, self._settings.result_ttl, self._node)

    def renew(
        self,
        worker: dict[str, Any],
        registrations: Sequence[Registration],
        recent: Mapping[str, Mapping[str, int]],
    ) -> Renewal:
        """`registrations` are of the models that it can serve, and `recent` is by queue."""
        wanted = {
            keys.version_queue(model.queue, model.fingerprint): math.ceil(model.version_wait * 1000)
            for registration in registrations
            for model in registration.models.values()
            if model.fingerprint
        }
        generations = {registration.catalog.generation for registration in registrations}
        self._memory.check()
        uptime, self._uptime = self._uptime, 0  # only the first renewal gives it
        renewal = self._heartbeats_lease.renew(
            worker=worker,
            uptime=math.ceil(uptime * 1000),
            maxmemory=self._memory.limit,
            recent=recent,
            wanted=wanted,
            generation=generations.pop() if len(generations) == 1 else None,
            aliases={alias: queue for each in registrations for alias, queue in each.aliases.items()},
        )
        with suppress(BusloadError):  # the next renewal tries again
            for registration in registrations:
                registration.follow(renewal.generation)
        return renewal

    def keep_up(self, progress: Progress) -> None:
        """Do what falls due in any queue, for ever. That can take too long for the heartbeat's thread."""
        lease = self.new_lease()
        while True:
            time.sleep(renewal_interval(self._settings.lease))
            with progress.attempt("run the timers"):
                upkeep.do_what_is_due(lease.connection, lease.lease_ms // 2)

    def leave(self, suspects: list[Claim]) -> None:
        """`suspects` stay under the lease, so that the death is counted."""
        with suppress(BusloadError):
            self.lease.reconcile(suspects, leaving=True)
