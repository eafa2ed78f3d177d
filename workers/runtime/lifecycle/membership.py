"""A worker's standing in the fleet: its lease, what it says of itself, and its part in the upkeep."""

import math
import secrets
import time
from collections import Counter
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
from busload.workers.runtime.request import Request


class Membership:
    def __init__(
        self, settings: WorkerSettings, node: str, name: str, uptime: float, connect: Callable[[], Connection]
    ) -> None:
        """`uptime` is Redis's."""
        self._settings, self._node, self._uptime, self._connect = settings, node, uptime, connect
        self._owner = secrets.token_hex(8)
        self.lease, self._heartbeats_lease = self.new_lease(), self.new_lease()
        self.registration = Registration(settings, name, self.lease.connection)
        self._memory = MemoryWatch(self.lease.connection)

    def new_lease(self) -> Lease:
        """On a connection of its own, for one thread."""
        seconds = lease_seconds(self._settings.lease)
        return Lease(self._connect(), self._owner, seconds, self._settings.result_ttl, self._node)

    def renew(
        self, worker: dict[str, Any], held: Sequence[Request], recent: Mapping[str, Mapping[str, int]]
    ) -> Renewal:
        """`recent` is by adapter."""
        models, in_hand = self.registration.models, Counter(request.adapter for request in held)
        serves = {
            model.queue: {"fingerprint": model.fingerprint, "held": in_hand[adapter]}
            for adapter, model in models.items()
        }
        wanted = {
            keys.version_queue(model.queue, model.fingerprint): math.ceil(model.version_wait * 1000)
            for model in models.values()
            if model.fingerprint
        }
        self._memory.check()
        uptime, self._uptime = self._uptime, 0  # only the first renewal gives it
        renewal = self._heartbeats_lease.renew(
            worker=worker | {"serves": serves},
            uptime=math.ceil(uptime * 1000),
            maxmemory=self._memory.limit,
            recent={models[adapter].queue: counts for adapter, counts in recent.items()},
            wanted=wanted,
            generation=self.registration.catalog.generation,
            aliases=self.registration.aliases,
        )
        with suppress(BusloadError):  # the next renewal tries again
            self.registration.follow(renewal.generation)
        return renewal

    def keep_up(self, progress: Progress) -> None:
        """Do what falls due in any queue, for ever. That can take too long for the heartbeat's thread."""
        lease = self.new_lease()
        while True:
            time.sleep(renewal_interval(self._settings.lease))
            with progress.attempt("run the timers"):
                upkeep.do_what_is_due(lease.connection, lease.lease_ms // 2)

    def leave(self, load_error: BusloadError | None, suspects: list[Claim] | None) -> None:
        """`suspects` stay under the lease, so that the death is counted. With None, everything does."""
        with suppress(BusloadError):
            for model in reversed(self.registration.models.values()):
                if load_error:
                    upkeep.take_back(self.lease.connection, model, self._owner, load_error)
            if suspects is not None:
                self.lease.reconcile(suspects, leaving=True)
