"""What the fleet asks of a worker's models: the work that waits, and who else could take it."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress

from busload.batching.placement import Waiting
from busload.errors import BusloadError
from busload.store import keys
from busload.store.backlog import LaneBacklog, read_backlog
from busload.store.leases import Lease
from busload.store.workers import Workers
from busload.workers.runtime.lifecycle.registration import Registration

_WORKERS_SECONDS = 0.25  # as often as they renew their leases


class Demand:
    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._backlog: dict[str, dict[int, LaneBacklog]] = {}
        self._workers, self._workers_read = Workers({}, 0), -math.inf

    def read(self, registrations: Sequence[Registration], now: float) -> None:
        """While Redis is away, nothing seems to wait."""
        self._backlog, connection = {}, self._lease.connection
        with suppress(BusloadError):
            if registrations and now - self._workers_read >= _WORKERS_SECONDS:
                self._workers, self._workers_read = Workers.read(connection), now
            self._backlog = read_backlog(connection, [q for each in registrations for q in _claimable(each)])

    def waiting(self, registration: Registration) -> dict[int, Waiting]:
        """By lane, for a model and its adapters together."""
        lanes: dict[int, Waiting] = {}
        for queue in _claimable(registration):
            for lane, (tokens, oldest, deadline) in self._backlog.get(queue, {}).items():
                rest = lanes.get(lane, Waiting(0, 0))
                lanes[lane] = Waiting(
                    rest.tokens + tokens, max(rest.oldest, oldest), min(rest.deadline, deadline)
                )
        return lanes

    def replicas_and_rank(self, registration: Registration) -> tuple[int, int]:
        """Among the other workers that could take the same requests. Each model orders them differently."""
        model, owner = registration.models[""], self._lease.owner
        entry = registration.catalog.entry(model.queue)
        asked_for = (
            each for each in entry.versions if keys.version_queue(model.queue, each) in self._backlog
        )
        version = model.fingerprint or next(asked_for, entry.current)
        others = [
            worker
            for worker in self._workers.live(model.queue)
            if worker.owner != owner and worker.serves and not (worker.is_silent or worker.no_room)
            if worker.fingerprint in (None, version)
        ]
        own_place = _place(model.queue, owner)
        replicas = sum(worker.state != "unloaded" for worker in others)
        return replicas, sum(_place(model.queue, worker.owner) < own_place for worker in others)


def _place(queue: str, owner: str) -> bytes:
    return hashlib.sha256(f"{queue} {owner}".encode()).digest()


def _claimable(registration: Registration) -> list[str]:
    """A standby takes only what is pinned to it. Until a model has loaded, it may be any of the versions."""
    queues = []
    for model in registration.models.values():
        entry = registration.catalog.entry(model.queue)
        versions = [model.fingerprint] if model.fingerprint else filter(None, entry.versions)
        queues += [keys.version_queue(model.queue, version) for version in versions]
        if model.fingerprint in (None, entry.current):
            queues.append(model.queue)
    return queues
