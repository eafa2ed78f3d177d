"""Celery's task events, for Flower: sent in bulk, off the hot path, and never with a caller's text."""

import logging
import math
import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

import orjson
from celery import Celery
from celery.utils.time import utcoffset

from busload.errors import RequestFailed
from busload.kinds import KINDS
from busload.store.claims import Poisoned, Verdict
from busload.wire import fast_base64
from busload.wire.models import name_of_queue, task_of_queue
from busload.workers.celery_node.reasons import POISON, reason_for
from busload.workers.runtime.observer import Observer
from busload.workers.runtime.request import Request

log = logging.getLogger(__name__)

MARKER = "busload"  # a field of every event here, so that Flower knows it to hold no text

_EXCHANGE, _ROUTING_KEY = "celeryev", "task.multi"
_FLUSH_SECONDS = 0.25
_EVENTS_PER_MESSAGE = 200
# Past this, the oldest are dropped: monitoring must never hold up work.
_MAX_BUFFERED = 50_000


class Events(Observer):
    def __init__(self, app: Celery, node: str, detail: Literal["full", "final", "off"]) -> None:
        self._app, self._detail = app, detail
        self._common = {"hostname": node, "pid": os.getpid(), "utcoffset": utcoffset(), MARKER: 1}
        self._buffer: deque[dict[str, Any]] = deque(maxlen=_MAX_BUFFERED)
        self._closed = threading.Event()
        self._sender = threading.Thread(target=self._send_all, name="events", daemon=True)
        self._sender.start()

    def claimed(self, requests: Sequence[Request]) -> None:
        if self._detail == "full":
            common = self._event("task-received")
            epoch = _monotonic_epoch()
            self._buffer.extend(
                {**common, **_task_fields(r.model.queue), "uuid": r.id, "sent": epoch + r.claim.arrived}
                for r in requests
            )

    def started(self, requests: Sequence[Request]) -> None:
        if requests and self._detail == "full":
            common = self._event("task-started")
            self._buffer.extend({**common, "uuid": request.id} for request in requests)

    def settled(self, outcomes: Sequence[tuple[Request, Verdict]]) -> None:
        if self._detail == "off":
            return
        common = self._event("task-succeeded")
        epoch = _monotonic_epoch()
        for request, verdict in outcomes:
            event = {**common, "uuid": request.id, "sent": epoch + request.claim.arrived}
            if self._detail == "final":
                event.update(_task_fields(request.model.queue))
            if request.spent.batch_size:  # it reached the model
                event["runtime"] = request.spent.compute
                event["result"] = (
                    f"{{'items': {len(request.items)}, 'batch_size': {request.spent.batch_size}}}"
                )
            if verdict == "failed":
                event.update(self._failure(request))
            elif verdict in ("cancelled", "expired"):
                event.update(type="task-revoked", terminated=False, signum=None, expired=verdict == "expired")
            elif verdict == "queued" and request.eta is None:
                event.update(type="task-retried", exception="handed back")
            elif verdict != "succeeded":
                continue
            self._buffer.append(event)

    def poisoned(self, requests: Sequence[Poisoned]) -> None:
        if self._detail == "off":
            return
        for request in requests:
            # The workers that held it may have died before they told Flower anything about it.
            event = self._event("task-failed") | _task_fields(request.queue)
            result = repr({"reason": POISON, "queue_ms": round((time.time() - request.arrived) * 1000)})
            event.update(uuid=request.id, sent=request.arrived, exception="poison", result=result)
            self._buffer.append(event)

    def close(self) -> None:
        self._closed.set()
        self._sender.join(2)

    def _failure(self, request: Request) -> dict[str, Any]:
        error = request.error or RequestFailed("the request failed")
        waited = max(0.0, (request.spent.started or time.monotonic()) - request.claim.arrived)
        result = {"reason": reason_for(error, KINDS[request.model.kind]), "queue_ms": round(waited * 1000)}
        if request.spent.batch_size:
            result |= {"items": len(request.items), "batch_size": request.spent.batch_size}
        return {"type": "task-failed", "exception": error.code, "result": repr(result)}

    def _event(self, kind: str) -> dict[str, Any]:
        return {**self._common, "type": kind, "timestamp": time.time(), "clock": self._app.clock.forward()}

    def _send_all(self) -> None:
        self._app.set_current()
        while not self._closed.is_set() or self._buffer:
            try:
                with self._app.connection_for_write() as connection:
                    self._send_on(connection)
            except Exception as error:
                log.debug("events were not sent: %s", type(error).__name__)
                if self._closed.wait(1):
                    return

    def _send_on(self, connection: Any) -> None:
        """Straight to Redis, which says how many monitors heard. kombu's `publish` is slow, and does not."""
        channel = connection.default_channel
        topic = f"{channel.keyprefix_fanout}{_EXCHANGE}/{_ROUTING_KEY}"
        while not self._closed.wait(_FLUSH_SECONDS) or self._buffer:
            monitors = 1
            for _ in range(math.ceil(len(self._buffer) / _EVENTS_PER_MESSAGE)):
                events = [self._buffer.popleft() for _ in range(min(len(self._buffer), _EVENTS_PER_MESSAGE))]
                if monitors:  # or Redis would throw these away too
                    monitors = channel.client.publish(topic, _as_message(events))


def _as_message(events: list[dict[str, Any]]) -> bytes:
    """As kombu's Redis transport writes one."""
    envelope = {
        "body": fast_base64.encode(orjson.dumps(events)),
        "content-type": "application/json",
        "content-encoding": "utf-8",
        "headers": {},
        "properties": {
            "body_encoding": "base64",
            "delivery_info": {"exchange": _EXCHANGE, "routing_key": _ROUTING_KEY},
            "delivery_tag": str(uuid.uuid4()),
        },
    }
    return orjson.dumps(envelope)


@lru_cache(maxsize=4096)
def _task_fields(queue: str) -> dict[str, Any]:
    """What a queue's requests have in common. Flower has no field for a model, so it shows as a kwarg."""
    model, task = name_of_queue(queue), task_of_queue(queue)
    return {"name": task, "routing_key": queue, "args": "()", "kwargs": repr({"model": model}), "retries": 0}


def _monotonic_epoch() -> float:
    """The Unix time at which the monotonic clock read zero."""
    return time.time() - time.monotonic()
