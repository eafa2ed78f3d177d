"""A worker's life: register, load, drain, and leave in good order or loudly."""

import logging
import os
import secrets
import signal
import socket
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

from prometheus_client import REGISTRY

from busload import logs
from busload.batching.placement import Placement
from busload.errors import BusloadError
from busload.settings import WorkerSettings
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.wire.lanes import LANES
from busload.workers.celery_node.app import create_app, share_users_app
from busload.workers.celery_node.canvas import Canvas
from busload.workers.celery_node.events import Events
from busload.workers.celery_node.node import Node
from busload.workers.host.host import Host
from busload.workers.host.listing import FindLoader, Listing
from busload.workers.host.model_threads import ModelThreads
from busload.workers.host.placer import Policy
from busload.workers.monitoring.models import AllModels
from busload.workers.monitoring.observers import logs_and_traces
from busload.workers.monitoring.probes import serve_probes
from busload.workers.runtime.device import Device
from busload.workers.runtime.drain import Drain
from busload.workers.runtime.lifecycle.engine_loader import find_loader
from busload.workers.runtime.lifecycle.heartbeat import Heartbeat, lease_seconds, renewal_interval
from busload.workers.runtime.lifecycle.membership import Membership
from busload.workers.runtime.lifecycle.preflight import check_redis
from busload.workers.runtime.lifecycle.threads import Threads
from busload.workers.runtime.loaded import Shared
from busload.workers.runtime.observer import Observers
from busload.workers.runtime.preparer import THREADS_PER_LANE
from busload.workers.runtime.progress import Progress
from busload.workers.runtime.request import Request

log = logging.getLogger(__name__)

# How many leases a duty may keep failing for, while Redis answers, before the worker exits.
_STALLED_LEASES = 3


def serve(
    settings: WorkerSettings,
    find_loader: FindLoader = find_loader,
    placement: Policy = Placement,
) -> int:
    """Run a worker until it is stopped or breaks, and return its exit status."""
    logs.configure(settings.log_level, settings.log_format)
    return Worker(settings, Listing(settings, find_loader), placement).run()


class Worker:
    """The main thread only supervises, so that it can still act when an engine hangs."""

    def __init__(self, settings: WorkerSettings, listing: Listing, placement: Policy) -> None:
        self._settings = settings
        self._address = Address.parse(settings.redis_url.get_secret_value() if settings.redis_url else None)
        kinds = {wanted.settings.kind.name for wanted in listing.wanted.values()}
        role = kinds.pop() if len(kinds) == 1 else "worker"
        self._name = f"{role}-{secrets.token_hex(3)}@{socket.gethostname()}"
        with closing(self._connect()) as connection:
            uptime = check_redis(connection, allow_eviction=settings.allow_eviction)
        self._member = Membership(settings, self._name, uptime, self._connect)
        self._threads = Threads()
        self._stopping = False

        share_users_app()
        app = create_app(self._address, settings.result_ttl)
        self._node = Node(app, self._name, self)
        self._progress = Progress(_STALLED_LEASES * settings.lease)
        self._canvas = Canvas(app, self._member.new_lease(), self._progress)
        self._events = Events(app, self._name, settings.events)
        self._observer = Observers(*logs_and_traces(), self._node, self._events)
        self._heartbeat = Heartbeat(self._renew, renewal_interval(settings.lease), self._progress)
        self._drain = Drain(Shared(self._member.new_lease(), self._progress), self._canvas.wake)
        engines = ModelThreads(self._threads, self._drain, Device(settings.lower_lane_share), self._observer)
        self._host = Host(settings, listing, placement, self._member.new_lease(), engines)
        REGISTRY.register(AllModels(lambda: [model.monitors for model in self._host.models]))
        self._probes = serve_probes(
            settings.metrics_host,
            settings.metrics_port,
            health=lambda: self._threads.broken,
            ready=self._unready,
        )

    def run(self) -> int:
        for signum in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signum, lambda *_: self.stop())
        self._host.register()
        self._start_threads()
        while not (self._stopping or self._threads.broken):
            time.sleep(0.1)
            self._watch()
        self._wind_down()
        self._leave()
        if self._host.is_hopeless() and (error := self._host.models[0].load_error):
            raise error
        return self._exit(1 if self._threads.broken else 0)

    def start(self) -> None:
        self._threads.start("host", self._run_host)

    def stop(self) -> None:
        self._stopping = True

    def held(self) -> Sequence[Request]:
        return list(self._drain.held.values())

    def states(self) -> Mapping[str, str]:
        return {queue: standing["state"] for queue, standing in self._serves().items()}

    def revoke(self, request_ids: Sequence[str]) -> None:
        self._member.lease.revoke(request_ids)

    def _start_threads(self) -> None:
        start, new_lease, shared = self._threads.start, self._member.new_lease, self._drain.shared
        start("heartbeat", self._heartbeat.run, self._settings.batch_timeout)
        start("upkeep", self._member.keep_up, self._progress)
        start("canvas", self._canvas.run)
        start("celery", self._node.run)
        start("drain", self._drain.run)
        start("notices", self._listen)
        for lane in LANES:
            for number in range(THREADS_PER_LANE):
                start(f"prepare-{lane}-{number}", shared.preparing.work, lane, new_lease(), shared.wake.set)
            start(f"encode-{lane}", shared.encoding.work, lane, new_lease(), shared.wake.set)

    def _run_host(self) -> None:
        self._node.wait_until_listening(timeout=3)
        self._host.run()

    def _listen(self) -> None:
        lease = self._member.new_lease()
        while True:
            queues = self._host.queues
            with suppress(BusloadError), closing(lease.connection):
                for notice in lease.notices(queues):
                    self._drain.notice(notice)
                    self._host.notice(notice)
                    if self._host.queues is not queues:
                        break
            time.sleep(0.1 if self._host.queues is queues else 0)

    def _watch(self) -> None:
        now, limit = time.monotonic(), self._settings.batch_timeout
        if stall := self._progress.stall():
            self._threads.fail(stall)
        elif now - self._drain.last_pass > limit + 30:
            self._threads.fail("the drain thread is stuck", "drain")
        elif self._host.is_hopeless():
            self._threads.broken = self._host.models[0].failure  # which it has logged
        # Not only the drain's: one that has left it may still be in a call, and so hold the device.
        for model in filter(None, [listed.loaded for listed in self._host.models]):
            # A remote engine only waits for its backend, and has its own limit for that.
            if not model.remote and now - (model.runner.oldest_call() or now) > limit:
                why = f"a model call has run for more than {limit:g} s (--batch-timeout)"
                self._threads.fail(why, culprit=model.queue)
            elif now - (model.preparer.oldest_call() or now) > limit + 30:
                why = f"a request has taken more than {limit + 30:g} s to prepare"
                self._threads.fail(why, culprit=model.queue)

    def _wind_down(self) -> None:
        self._host.stop()
        grace = 0.0 if self._threads.broken else self._settings.grace_period
        if self._threads.broken:
            self._drain.halt()
        else:
            log.info("stopping; running requests have %g s to finish", grace)
            self._drain.stop(grace)
        self._threads.join("drain", grace + 3)
        for model in self._drain.models:
            model.release()

    def _leave(self) -> None:
        self._canvas.stop()
        self._heartbeat.stop()
        self._threads.join("heartbeat", 1)
        # If the drain thread broke, any message that it claimed may be the cause, and the lease just lapses.
        if "drain" not in self._threads.failed:
            self._member.leave([request.claim for request in self._suspects()])
        self._observer.close()
        for name in ("canvas", "celery"):
            self._threads.join(name, 2.5)

    def _suspects(self) -> list[Request]:
        """What may have broken the worker. It stays under the lease, so that the death is counted."""
        culprit = self._threads.culprit
        models = [model for model in self._drain.models if culprit in (None, model.queue)]
        guilty = [model for model in models if model.blames_requests or not model.is_broken]
        return [request for model in guilty for request in model.held.values() if self._threads.broken]

    def _exit(self, status: int) -> int:
        is_weighing = any(model.weights is None for model in self._host.models)
        if not self._threads.join_all("engine", 2.5) or is_weighing:
            # Python cannot end a thread, and shutting down around one that is inside torch aborts.
            logging.shutdown()
            sys.stdout.flush()
            os._exit(status)
        return status

    def _renew(self) -> None:
        models = self._host.models
        recent = {queue: counts.take() for model in models for queue, counts in model.monitors.recent.items()}
        registrations = [model.registration for model in models if not model.failure]
        renewal = self._member.renew(self._describe(), registrations, recent)
        if renewal.callbacks_due or self._progress.failing("send callbacks"):
            self._canvas.wake()
        if renewal.redone:
            log.warning("a worker's lease lapsed; its %d requests are back in line", renewal.redone)
        for request in renewal.poisoned:
            log.error(
                "a request killed three workers; see `busload dead list`", extra={"request_id": request.id}
            )
        self._events.poisoned(renewal.poisoned)

    def _describe(self) -> dict[str, Any]:
        return {
            "name": self._name,
            "pid": os.getpid(),
            "host": socket.gethostname(),
            "metrics_port": self._probes.server_port,
            "is_ready": not self._unready(),
            "serves": self._serves(),
            **self._host.describe(),
        }

    def _serves(self) -> dict[str, dict[str, Any]]:
        held = Counter(request.model.queue for request in self.held())
        stopping = {"state": "stopping"} if self._stopping else {}
        return {
            queue: standing | {"held": held[queue]} | stopping
            for model in self._host.models
            for queue, standing in model.describe().items()
        }

    def _unready(self) -> str | None:
        if self._threads.broken or self._stopping:
            return self._threads.broken or "stopping"
        return self._host.unready() or self._progress.trouble()

    def _connect(self) -> Connection:
        return Connection(self._address, timeout=min(5.0, max(1.0, lease_seconds(self._settings.lease) / 3)))
