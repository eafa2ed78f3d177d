"""A worker's life: register, load, drain, and leave in good order or loudly."""

import gc
import logging
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from busload import logs
from busload.errors import BusloadError, ModelLoadError
from busload.settings import WorkerSettings
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.wire.lanes import LANES
from busload.wire.models import queue_name, task_name
from busload.workers.celery_node.app import create_app, share_users_app
from busload.workers.celery_node.canvas import Canvas
from busload.workers.celery_node.events import Events
from busload.workers.celery_node.node import Identity, Node
from busload.workers.engines.protocol import Engine, EngineOptions, RemoteEngine
from busload.workers.monitoring.observers import monitors
from busload.workers.monitoring.probes import serve_probes
from busload.workers.monitoring.recent_counts import RecentCounts
from busload.workers.runtime.drain import Drain
from busload.workers.runtime.intake import Intake
from busload.workers.runtime.lifecycle.engine_loader import (
    EngineLoader,
    engine_options,
    find_loader,
    make_runner,
)
from busload.workers.runtime.lifecycle.heartbeat import Heartbeat, lease_seconds, renewal_interval
from busload.workers.runtime.lifecycle.membership import Membership
from busload.workers.runtime.lifecycle.preflight import check_redis
from busload.workers.runtime.lifecycle.threads import Threads
from busload.workers.runtime.observer import Observers
from busload.workers.runtime.preparer import THREADS_PER_LANE
from busload.workers.runtime.progress import Progress
from busload.workers.runtime.request import Request
from busload.workers.runtime.runners.base import Runner

log = logging.getLogger(__name__)

# How many leases a duty may keep failing for, while Redis answers, before the worker exits.
_STALLED_LEASES = 3


def serve(settings: WorkerSettings, loader: EngineLoader | None = None) -> int:
    """Run a worker until it is stopped or breaks, and return its exit status."""
    logs.configure(settings.log_level, settings.log_format)
    return Worker(settings, loader or find_loader(settings)).run()


class Worker:
    """The main thread only supervises, so that it can still act when the engine hangs."""

    def __init__(self, settings: WorkerSettings, loader: EngineLoader) -> None:
        self._settings, self._loader = settings, loader
        self._address = Address.parse(settings.redis_url.get_secret_value() if settings.redis_url else None)
        kind = settings.kind.name
        node = f"{kind}-{secrets.token_hex(3)}@{socket.gethostname()}"
        self._identity = Identity(
            node, task_name(kind, loader.name), queue_name(kind, loader.name), (*settings.adapter,)
        )
        with closing(self._connect()) as connection:
            uptime = check_redis(connection, allow_eviction=settings.allow_eviction)
        self._member = Membership(settings, node, loader.name, uptime, self._connect)
        self._threads = Threads()
        self._stopping = False

        share_users_app()
        app = create_app(self._address, settings.result_ttl)
        self._node = Node(app, self._identity, self)
        self._progress = Progress(_STALLED_LEASES * settings.lease)
        self._canvas = Canvas(app, self._member.new_lease(), self._progress)
        self._events = Events(app, self._identity, settings.events)
        self._observer = Observers(self._node, self._events)
        self._heartbeat = Heartbeat(self._renew, renewal_interval(settings.lease), self._progress)
        self._probes = serve_probes(
            settings.metrics_host,
            settings.metrics_port,
            health=lambda: self._threads.broken,
            ready=self._unready,
        )

        self._load_error: BusloadError | None = None
        self._engine: Engine | None = None
        self._remote: RemoteEngine | None = None
        self._recent: dict[str, RecentCounts] = {}
        self._runner: Runner | None = None
        self._drain: Drain | None = None

    def run(self) -> int:
        for signum in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signum, lambda *_: self.stop())
        self._reserve_names()
        log.info("%s is loading %s", self._identity.node, self._settings.source)
        self._threads.start("heartbeat", self._heartbeat.run, self._settings.batch_timeout)
        self._threads.start("upkeep", self._member.keep_up, self._progress)
        self._threads.start("canvas", self._canvas.run)
        self._threads.start("celery", self._node.run)
        while not (self._stopping or self._threads.broken):
            time.sleep(0.1)
            self._watch()
        self._wind_down()
        self._leave()
        if self._load_error:
            raise self._load_error
        return self._exit(1 if self._threads.broken else 0)

    def start(self) -> None:
        self._threads.start("engine", self._load_and_work)

    def stop(self) -> None:
        self._stopping = True

    def held(self) -> Sequence[Request]:
        return list(self._drain.held.values()) if self._drain else []

    def revoke(self, request_ids: Sequence[str]) -> None:
        self._member.lease.revoke(request_ids)

    def _reserve_names(self) -> None:
        try:
            self._member.registration.reserve()
        except BusloadError as error:
            self._member.leave(error, None)
            raise

    def _load_and_work(self) -> None:
        try:
            engine = self._engine = self._loader.load(self._engine_options())
        except Exception as error:
            wrapped = ModelLoadError(f"cannot load {self._settings.source}: {type(error).__name__}: {error}")
            self._load_error = error if isinstance(error, BusloadError) else wrapped
            self._threads.broken = "the model did not load"
            return
        self._work(engine)
        engine.close()

    def _work(self, engine: Engine) -> None:
        self._remote = engine if isinstance(engine, RemoteEngine) else None
        info = engine.info
        self._member.registration.note_loaded(info)
        models = self._member.registration.models
        self._recent = {adapter: RecentCounts(info, adapter) for adapter in models}
        self._observer = Observers(*monitors(models, info), *self._recent.values(), self._node, self._events)
        gc.freeze()  # or each full collection walks the whole of torch and the model
        gc.set_threshold(20_000)  # a batch's objects are then mostly gone before a collection sees them
        self._node.wait_until_listening(timeout=3)

        wake, lease = threading.Event(), self._member.new_lease()
        runner = self._runner = make_runner(engine, self._loader, self._settings, self._observer, wake.set)
        intakes = {adapter: Intake(models[adapter], engine, lease.local_time) for adapter in models}
        drain = Drain(
            models,
            lease,
            intakes,
            runner,
            self._observer,
            self._progress,
            wake,
            self._canvas.wake,
            self._outage,
        )
        if self._stopping:
            return
        self._threads.start("drain", drain.run)
        self._threads.start("notices", self._listen, drain)
        for lane in LANES:
            for number in range(THREADS_PER_LANE):
                self._threads.start(
                    f"prepare-{lane}-{number}", drain.preparer.work, lane, self._member.new_lease()
                )
            self._threads.start(f"encode-{lane}", drain.replies.work, lane, self._member.new_lease())
        self._drain = drain
        helpers = [f"engine-{number}" for number in range(1, info.concurrency)]
        for name in helpers:
            self._threads.start(name, runner.work)
        names = ", ".join(model.name for model in models.values())
        log.info("%s is ready: %s (%s)", self._identity.node, names, info.description)
        runner.work()
        for name in helpers:
            self._threads.join(name, None)

    def _engine_options(self) -> EngineOptions:
        """A restart must not take whatever the hub's `main` has become, if the name is pinned."""
        options = engine_options(self._settings)
        if not options.revision and (commit := self._member.registration.pinned_commit()):
            log.info("its name is pinned to the commit %s; `--revision main` loads the newest", commit)
            return replace(options, revision=commit)
        return options

    def _listen(self, drain: Drain) -> None:
        lease = self._member.new_lease()
        while True:
            with suppress(BusloadError):
                for queue, subject in lease.notices(drain.feeds.by_queue):
                    drain.notice(queue, subject)
            time.sleep(0.1)

    def _watch(self) -> None:
        if stall := self._progress.stall():
            self._threads.fail(stall)
        elif self._runner and self._drain:
            now, limit = time.monotonic(), self._settings.batch_timeout
            # A remote engine only waits for its backend, and has its own limit for that.
            if not self._remote and now - (self._runner.oldest_call() or now) > limit:
                self._threads.fail(f"a model call has run for more than {limit:g} s (--batch-timeout)")
            elif now - (self._drain.preparer.oldest_call() or now) > limit + 30:
                self._threads.fail(f"a request has taken more than {limit + 30:g} s to prepare")
            elif now - self._drain.last_pass > limit + 30:
                self._threads.fail("the drain thread is stuck", "drain")

    def _wind_down(self) -> None:
        if not (self._drain and self._runner):
            return
        grace = 0.0 if self._threads.broken else self._settings.grace_period
        if self._threads.broken:
            self._drain.halt()
        else:
            log.info("stopping; running requests have %g s to finish", grace)
            self._drain.stop(grace)
        self._threads.join("drain", grace + 3)
        self._runner.close()

    def _leave(self) -> None:
        self._canvas.stop()
        self._heartbeat.stop()
        self._threads.join("heartbeat", 1)
        # What a broken worker holds may be the cause, so it stays under the lease, and the death is counted.
        # If the drain thread broke, so may any message that it claimed.
        may_be_guilty = self._threads.broken and not self._threads.engine_is_to_blame
        suspects = [request.claim for request in self.held() if may_be_guilty]
        self._member.leave(self._load_error, None if "drain" in self._threads.failed else suspects)
        self._observer.close()
        for name in ("canvas", "celery"):
            self._threads.join(name, 2.5)

    def _exit(self, status: int) -> int:
        if self._runner and not self._runner.oldest_call():
            self._threads.join("engine", 2.5)  # it is closing
        if self._threads.is_alive("engine"):
            # Python cannot end a thread, and shutting down around one that is inside torch aborts.
            logging.shutdown()
            sys.stdout.flush()
            os._exit(status)
        return status

    def _renew(self) -> None:
        recent = {adapter: counts.take() for adapter, counts in self._recent.items()}
        renewal = self._member.renew(self._describe(), self.held(), recent)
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
        # A worker that waits for its backend is "loading".
        outage = self._outage()
        info = self._engine.info if self._engine else None
        return {
            "name": self._identity.node,
            "state": "stopping" if self._stopping else "ready" if self._drain and not outage else "loading",
            "pid": os.getpid(),
            "host": socket.gethostname(),
            "engine": outage or (info.current_description() if info else ""),
            "failed_audits": info.ladder.audits["failed"] if info and info.ladder else 0,
            "metrics_port": self._probes.server_port,
        }

    def _unready(self) -> str | None:
        if self._threads.broken or self._stopping:
            return self._threads.broken or "stopping"
        if not self._drain:
            return "loading"
        return self._progress.trouble() or self._outage()

    def _outage(self) -> str | None:
        return self._remote.outage if self._remote else None

    def _connect(self) -> Connection:
        return Connection(self._address, timeout=min(5.0, max(1.0, lease_seconds(self._settings.lease) / 3)))
