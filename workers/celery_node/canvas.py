"""Celery's links, chains and chords, sent at least once from the outbox.

This leans on Celery's result backend for all but the order of the calls. The tests hold it to that.
"""

import json
import logging
import threading
import traceback
from typing import Any

from celery import Celery, states
from celery.app.task import Context
from kombu.exceptions import OperationalError

from busload.errors import BusloadError
from busload.logs import without_text
from busload.store.claims import Callback
from busload.store.connection.diagnosis import REDIS_ERRORS
from busload.store.leases import Lease
from busload.wire.messages import UnreadableMessage, decode_message
from busload.workers.celery_node.router import parent_queue
from busload.workers.runtime.progress import Progress

log = logging.getLogger(__name__)

_BATCH_SIZE = 16


class Canvas:
    def __init__(self, app: Celery, lease: Lease, progress: Progress) -> None:
        self._app, self._lease, self._progress = app, lease, progress
        self._due = threading.Event()
        self._stopped = False

    def wake(self) -> None:
        self._due.set()

    def stop(self) -> None:
        self._stopped = True
        self._due.set()

    def run(self) -> None:
        # Celery binds the members of a nested group or chain to the current app, whatever it is told.
        self._app.set_current()
        while not self._stopped:
            self._due.wait()
            self._due.clear()
            with self._progress.attempt("send callbacks"):  # after a failure, they stay in the outbox
                self._send_due()

    def _send_due(self) -> None:
        sent: list[str] = []
        while callbacks := self._lease.callbacks(sent, _BATCH_SIZE):
            sent = [callback.id for callback in callbacks if self._try_send(callback)]
            if not self._lease.connection.is_connected():
                sent = []  # they may have gone to a primary that is gone, so they must come due again

    def _try_send(self, callback: Callback) -> bool:
        """False if it is worth trying again."""
        try:
            self._send(callback)
        except UnreadableMessage:
            pass
        except (BusloadError, OperationalError, *REDIS_ERRORS):  # the first is the router's
            return False
        except Exception as error:
            if _is_closed_channel(error):
                return False
            log.error(
                "its callbacks cannot be sent: %s", without_text(error), extra={"request_id": callback.id}
            )
        return True

    def _send(self, callback: Callback) -> None:
        message, stored = decode_message(callback.message), json.loads(callback.result)
        delivery_info = {
            **message.properties.get("delivery_info", {}),
            "priority": message.properties.get("priority"),
        }
        request = Context(message.headers, **message.embed, delivery_info=delivery_info, args=(), kwargs={})
        parent_queue.set(callback.queue)
        if stored["status"] == states.SUCCESS:
            self._succeed(request, stored["result"])
        else:
            self._fail(request, stored["status"], self._app.backend.exception_to_python(stored["result"]))

    def _succeed(self, request: Context, result: Any) -> None:
        lineage = {"parent_id": request.id, "root_id": request.root_id or request.id}
        for link in request.callbacks or ():
            self._app.signature(link).apply_async((result,), **lineage)
        if request.chain:
            *later, following = request.chain
            self._app.signature(following).apply_async((result,), chain=later, **lineage)
        self._app.backend.mark_as_done(request.id, result, request=request, store_result=False)

    def _fail(self, request: Context, state: str, error: BaseException) -> None:
        # Its own result is stored already. The rest of its chain must end too, or their callers hang.
        chain, request.chain = request.chain, None
        self._app.backend._fail_chain(chain, error, None, state=state)
        failed = state == states.FAILURE
        self._app.backend.mark_as_failure(
            request.id, error, request=request, store_result=False, call_errbacks=failed, state=state
        )


def _is_closed_channel(error: Exception) -> bool:
    """Cut off again while it reconnects, kombu goes on with a channel that it has closed."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(error, AttributeError) and frame.f_globals["__name__"].startswith("kombu.transport")
