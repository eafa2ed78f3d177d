"""Chooses the queue of a callback that names none: a worker does not have its caller's `task_routes`."""

import time
from contextvars import ContextVar
from typing import Any

from busload.kinds import MODEL_KINDS
from busload.store.catalog.entries import Catalog
from busload.store.catalog.storage import refreshed
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.wire.messages import SENT_AT
from busload.wire.models import queue_name, task_name

# The queue of the request whose callbacks are being sent. Any worker sends any model's.
parent_queue: ContextVar[str | None] = ContextVar("parent_queue", default=None)


class Router:
    """A busload task goes to its model, and any other to the callback queue of its parent's model."""

    def __init__(self, address: Address) -> None:
        self._connection = Connection(address)
        self._catalog = Catalog()

    def __call__(self, name: str, args: Any, kwargs: Any, options: Any, **_: Any) -> dict[str, Any] | None:
        if options.get("queue"):
            return None
        self._catalog = refreshed(self._connection, self._catalog)
        if queue := _model_queue(self._catalog, name, kwargs or {}):
            return {"queue": queue}
        parent = self._catalog.entry(parent_queue.get() or "").model
        if parent is None or options.get("exchange"):
            return None
        # The queue is only a guess. Left undeclared, it tells `busload status` that no app has heard of it.
        return {"queue": parent.callback_queue, "declare": [], SENT_AT: int(time.time())}


def _model_queue(catalog: Catalog, task: str, kwargs: dict[str, Any]) -> str | None:
    if catalog.get("task", task):
        return queue_name("task", task)
    for kind in MODEL_KINDS:
        name = kwargs.get("model") or catalog.default_of(kind)
        if name and task == task_name(kind, name):
            model = catalog.get(kind, str(name))
            return model.queue if model else queue_name(kind, name)
    return None
