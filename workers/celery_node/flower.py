"""Flower, on our Celery app. All that we take from Flower's internals is here and in flower_guard.py.

tests/workers/celery_node/test_flower_contract.py holds it to the installed Flower.
"""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import cache, partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from celery import Celery
from celery.app.control import Control
from flower.app import Flower
from flower.events import Events
from flower.options import options
from flower.urls import settings
from flower.views import BaseHandler
from flower.views.workers import WorkerView
from tornado.ioloop import IOLoop, PeriodicCallback
from tornado.web import HTTPError, RequestHandler, authenticated

from busload.errors import BusloadError, ConfigurationError
from busload.store import scripts
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.survey import survey
from busload.wire.tenants import own_id
from busload.workers.celery_node.app import create_app
from busload.workers.celery_node.flower_guard import Guard
from busload.workers.runtime.lifecycle.preflight import check_redis

log = logging.getLogger(__name__)

T = TypeVar("T")

_REINSPECT_SECONDS = 5
_FORGET_WORKERS_SECONDS = 300
_MAX_EVENT_BACKLOG = 50_000
_PROBE_SECONDS = 2


def serve(
    address: Address, guard: Guard | None, *, host: str, port: int, login: str | None, max_tasks: int
) -> None:
    """Run Flower until SIGTERM or Ctrl-C, behind either a `guard` or a `login`."""
    # These warn of every 404, and eight times of a worker that leaves while it is inspected.
    for name in ("tornado.access", "flower.inspector"):
        logging.getLogger(name).setLevel(logging.ERROR)
    _with_connection(address, partial(check_redis, allow_eviction=True))  # Flower stores nothing

    # Flower's views read the global options, so a copy would not do.
    options.address, options.port, options.max_tasks = host, port, max_tasks
    options.basic_auth = [login] if login else []
    options.purge_offline_workers = _FORGET_WORKERS_SECONDS
    options.tasks_columns = "name,kwargs,uuid,state,exception,result,received,runtime,worker"
    asyncio.run(_run(address, guard))


async def _run(address: Address, guard: Guard | None) -> None:
    flower = _Flower(address, guard)
    try:
        port = flower.start_http_server()
    except OSError as error:
        where = f"{options.address}:{options.port}"
        raise ConfigurationError(
            f"Flower cannot listen on {where} ({error.strerror}); pass another --host or --port"
        ) from None
    stopped = asyncio.Event()
    for signum in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signum, stopped.set)
    probe = Connection(address, timeout=_PROBE_SECONDS)
    _probe_for_failover(probe)  # first, so that it is on the same node as the events
    await flower.refresh_keys()
    flower.events.start()
    PeriodicCallback(flower.refresh_keys, 1000).start()
    PeriodicCallback(flower.refresh_workers, 500).start()
    PeriodicCallback(lambda: asyncio.to_thread(_probe_for_failover, probe), _PROBE_SECONDS * 1000).start()
    log.info("Flower is at http://%s:%d", options.address, port)
    await stopped.wait()


def _probe_for_failover(connection: Connection) -> None:
    """Flower only listens. A call is what shows that its node has frozen or turned read-only."""
    with suppress(BusloadError):
        connection.run(scripts.HAS_ROOM, [])


class _Flower(Flower):  # type: ignore[misc]
    def __init__(self, address: Address, guard: Guard | None = None) -> None:
        app, loop = create_app(address), IOLoop.current()
        app.set_default()  # for Flower's threads; no code of the user's runs here
        app.control = _Control(app, address)
        # A worker's --events decides what it sends, so Flower need not keep switching events on.
        events = _BoundedEvents(app, loop, enable_events=False, max_tasks_in_memory=options.max_tasks)
        super().__init__(options=options, capp=app, events=events, io_loop=loop, **settings)
        self.guard = events.guard = guard
        self.queues = _Queues(address)
        self._inspected_at: dict[str, float] = {}

    def get_handler_delegate(self, request: Any, target_class: type, *args: Any, **kwargs: Any) -> Any:
        return super().get_handler_delegate(request, _adapted(target_class), *args, **kwargs)

    async def refresh_keys(self) -> None:
        """Once keys exist, only a login sees tenants' names, which requests' stored ids hold."""
        if not self.guard:
            return
        with suppress(BusloadError):
            await asyncio.to_thread(self.guard.look_for_keys)
        if self.guard.has_keys:
            self._hide_tenant_names()

    def _hide_tenant_names(self) -> None:
        state, inspector = self.events.state, self.inspector
        if inspector.inspect_methods != (plain := inspector.methods_to_inspect(None)):
            inspector.inspect_methods = plain  # without the lists of a worker's requests
            self.workers.clear()
            self._inspected_at.clear()
            if any(own_id(task_id) != task_id for task_id in list(state.tasks)):
                state.clear_tasks(ready=False)

    def refresh_workers(self) -> None:
        """Stock Flower inspects only the workers that it finds at its start, and never forgets one."""
        state, now = self.events.state, time.time()
        self.purge_offline_worker_metrics()
        for name, worker in list(state.workers.items()):
            if worker.alive:
                inspected = {"stats", "active_queues"} <= self.workers.get(name, {}).keys()
                if not inspected and now - self._inspected_at.get(name, 0) > _REINSPECT_SECONDS:
                    self._inspected_at[name] = now
                    self.update_workers(name)
            elif now - _last_seen(worker) > _FORGET_WORKERS_SECONDS:
                for known in (state.workers, state.counter, self.workers, self._inspected_at):
                    known.pop(name, None)


def _last_seen(worker: Any) -> float:
    return float(max(worker.heartbeats, default=getattr(worker, "timestamp", None) or time.time()))


class _Control(Control):  # type: ignore[misc]
    def __init__(self, app: Celery, address: Address) -> None:
        super().__init__(app)
        self._address = address

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        """kombu would wait for Redis for ever. A button must fail instead, not act long after the click."""
        _with_connection(self._address, Connection.ping)
        return super().broadcast(*args, **kwargs)

    def revoke(self, task_id: str, **options: Any) -> Any:
        """Celery's revoke is only a broadcast, which is lost while every model is scaled to zero."""
        _with_connection(self._address, lambda connection: connection.run(scripts.CANCEL, [{"id": task_id}]))
        return super().revoke(task_id, **options)


def _with_connection(address: Address, action: Callable[[Connection], T]) -> T:
    """On a connection of its own: Flower asks seldom, and one kept from before a restart would fail."""
    with closing(Connection(address)) as connection:
        return action(connection)


class _BoundedEvents(Events):  # type: ignore[misc]
    """Workers can outrun Flower, whose own backlog of events has no limit."""

    guard: Guard | None = None
    _received = _applied = 0  # each is written by one thread only
    _warned = -float("inf")

    def on_event(self, event: dict[str, Any]) -> None:
        if self._received - self._applied < _MAX_EVENT_BACKLOG or event["type"].startswith("worker-"):
            self._received += 1
            self.io_loop.add_callback(self._apply, event)
        elif time.monotonic() - self._warned > 60:
            self._warned = time.monotonic()
            log.warning("Flower is behind and skips events; start the workers with --events final or off")

    def _apply(self, event: dict[str, Any]) -> None:
        self._applied += 1
        self.state.event(self.guard.masked(event) if self.guard else event)


class _Queues:
    """Stands in for Flower's broker. It lists the registered models, so a queue needs no worker to show."""

    def __init__(self, address: Address) -> None:
        self._address = address

    async def queues(self, _: Iterable[str]) -> list[dict[str, Any]]:
        try:
            seen = await asyncio.to_thread(_with_connection, self._address, survey)
        except BusloadError as error:
            raise HTTPError(503, "%s", error.message) from None
        rows = []
        for name, queue in sorted(seen.queues.items()):
            waiting = sum(lane.length for lane in queue.lanes)
            held = sum(worker.held for worker in queue.workers)
            loaded = sum(worker.state == "ready" for worker in queue.workers)
            counts = {"messages_ready": waiting, "messages_unacknowledged": held, "consumers": loaded}
            rows.append({"name": name, "messages": waiting, **counts})
        return rows


class _Guarded(RequestHandler):
    """Mixed into every handler."""

    application: _Flower

    async def prepare(self) -> None:
        if guard := self.application.guard:
            await guard.check(self)
        super().prepare()


class _Handler(_Guarded, BaseHandler):  # type: ignore[misc]
    """Mixed into each of Flower's own handlers."""

    # The pages' buttons call the API. Flower's own switch for this would open it to every web site as well.
    unauthenticated_api = True

    def set_default_headers(self) -> None:
        self.set_header("X-Content-Type-Options", "nosniff")

    def check_xsrf_cookie(self) -> None:
        site, origin = (self.request.headers.get(name) for name in ("Sec-Fetch-Site", "Origin"))
        foreign = site != "same-origin" if site else origin and urlsplit(origin).netloc != self.request.host
        if foreign:
            raise HTTPError(403, "Another site may not call Flower")

    def get_current_user(self) -> Any:
        try:
            return super().get_current_user()
        except TypeError:  # Flower cannot compare a login that is not ASCII
            raise HTTPError(401) from None

    def get_broker(self) -> Any:
        return self.application.queues


class _WorkerPage(WorkerView):  # type: ignore[misc]
    @authenticated
    async def get(self, name: str) -> None:
        """Flower's own shows what it found at the visit before, when other models may have been loaded."""
        worker = self.application.events.state.workers.get(name)
        if worker and worker.alive:
            await self.application.update_workers(name)
        await super().get(name)


@cache
def _adapted(handler: type) -> type:
    handler = _WorkerPage if handler is WorkerView else handler
    return type(handler.__name__, (_Handler if issubclass(handler, BaseHandler) else _Guarded, handler), {})
