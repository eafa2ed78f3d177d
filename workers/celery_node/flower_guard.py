"""What Flower does for a caller when it has no login to ask for."""

import asyncio
import hmac
import os
from contextlib import closing
from typing import Any

from flower.api import control, tasks, workers
from flower.views import broker, error, monitor
from flower.views import tasks as task_pages
from flower.views import workers as worker_pages
from tornado.web import HTTPError, RequestHandler, StaticFileHandler

from busload.errors import BusloadError
from busload.store import fleet
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.wire.hosts import AllowedHosts
from busload.wire.tenants import own_id
from busload.workers.celery_node.events import MARKER

# Any other handler is refused, and so is one that a later Flower adds. These show only what events say.
_VIEWS = (
    worker_pages.WorkersView,
    worker_pages.WorkerView,
    task_pages.TasksView,
    task_pages.TaskView,
    task_pages.TasksDataTable,
    broker.BrokerView,
    workers.ListWorkers,
    tasks.ListTasks,
    tasks.ListTaskTypes,
    tasks.TaskInfo,
    tasks.GetQueueLengths,
    monitor.Metrics,
    monitor.Healthcheck,
    error.NotFoundErrorHandler,
    StaticFileHandler,
)
# In the events of other Celery apps, these can hold a request, or the result that a callback was given.
_TEXTS = frozenset({"args", "kwargs", "result", "exception", "traceback"})
_SET_A_LOGIN = "start Flower with BUSLOAD_FLOWER_LOGIN=USER:PASSWORD"


class Guard:
    def __init__(self, address: Address, hosts: AllowedHosts, *, has_keys: bool) -> None:
        self.has_keys = has_keys  # never goes back to False, whatever Redis loses
        self._address = address
        self._hosts = hosts
        self._secret = os.urandom(16)

    def look_for_keys(self) -> None:
        if not self.has_keys:
            with closing(Connection(self._address)) as connection:
                if fleet.has_keys(connection):
                    self.has_keys = True

    async def check(self, handler: RequestHandler) -> None:
        if not self._hosts.allow(handler.request.headers.get("Host")):
            raise HTTPError(
                403, f"Flower does not go by that name; add it to --allowed-hosts, or {_SET_A_LOGIN}"
            )
        if isinstance(handler, _VIEWS):
            return
        if not isinstance(handler, control.ControlHandler):
            raise HTTPError(403, f"To read results or send tasks, {_SET_A_LOGIN}")
        try:
            await asyncio.to_thread(self.look_for_keys)
        except BusloadError as outage:
            raise HTTPError(503, "%s", outage.message) from None
        if self.has_keys:
            raise HTTPError(403, f"API keys are in force, so to change anything, {_SET_A_LOGIN}")

    def masked(self, event: dict[str, Any]) -> dict[str, Any]:
        """An event with no caller's text, and once keys exist, with a pseudonym for its tenant."""
        if MARKER not in event:
            event = {field: value for field, value in event.items() if field not in _TEXTS}
        stored_id = str(event.get("uuid", ""))
        if not self.has_keys or (request_id := own_id(stored_id)) == stored_id:
            return event
        pseudonym = hmac.digest(self._secret, stored_id.partition(":")[0].encode(), "sha256").hex()[:8]
        return event | {"uuid": f"@~{pseudonym}:{request_id}"}
