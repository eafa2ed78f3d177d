"""From a claimed message to a request that is ready to run, or to the reason why it cannot."""

import logging
import math
import time
from collections.abc import Callable

from busload.errors import BusloadError, Conflict, ItemError, RequestTooLarge
from busload.kinds import KINDS
from busload.logs import without_text
from busload.store.claims import Fetched
from busload.wire.bodies import Body
from busload.wire.limits import MAX_EXPIRES_SECONDS, MAX_REQUEST_BYTES, MAX_STOCK_RESULT_BYTES
from busload.wire.messages import Message, UnreadableMessage, decode_message
from busload.wire.models import ModelInfo, task_name
from busload.workers.engines.protocol import AdaptedEngine, Engine
from busload.workers.runtime import streams
from busload.workers.runtime.request import Request, detached

log = logging.getLogger(__name__)

# Base64 adds a third, and Python's JSON takes up to three times the bytes of UTF-8.
_MAX_MESSAGE_BYTES = 4 * MAX_REQUEST_BYTES + 2**16


class Intake:
    """Decodes, checks and tokenises a request."""

    def __init__(self, engine: Engine, local_time: Callable[[float], float]) -> None:
        self._engine, self._local_time = engine, local_time

    def prepare(self, request: Request, fetched: Fetched) -> None:
        """Safe to call from any thread. It never calls Redis, so any error is the request's own."""
        try:
            message = request.message = self._read(fetched.message)
            tenant = message.tenant  # raises if its header is no name
            if not message.admitted and self._comes_early(request, message, time.monotonic()):
                return
            body = request.body = request.body or _body_of(message, request.model)
            if body.fingerprint:
                _check_version(request, body.fingerprint, "the request is pinned to")
            if fetched.events:
                _check_version(request, request.claim.streamed_by or "", "its first tokens came from")
            if request.phase != "checked" and (check := body.start_check(tenant)):
                request.phase, request.check = "checking", check
                return
            self._make_items(request, message, body)
            if fetched.events:
                streams.replay(request, fetched.events)
        except Exception as error:
            request.error = as_failure(request, error)

    def _read(self, raw: bytes) -> Message:
        if len(raw) > _MAX_MESSAGE_BYTES:
            raise RequestTooLarge(
                f"the request is past the limit of {MAX_REQUEST_BYTES:,} bytes, so split it"
            )
        return decode_message(raw)

    def _comes_early(self, request: Request, message: Message, now: float) -> bool:
        """Take in a stock message's `expires` and `eta`, which the Lua scripts cannot read."""
        latest = now + 100 * MAX_EXPIRES_SECONDS
        if (expires := message.time("expires")) is not None:
            request.claim.deadline = min(self._local_time(expires), latest)
        eta = message.time("eta")
        if eta is not None and now < (moment := self._local_time(eta)) - 0.005:
            request.eta = min(moment, latest) if now < request.claim.deadline else None
        return request.eta is not None

    def _make_items(self, request: Request, message: Message, body: Body) -> None:
        result_bytes = request.expected_bytes = body.expected_result_bytes(request.model)
        if not (message.admitted or KINDS[request.model.kind].streams):  # a stream's size is only a guess
            check_stock_size(result_bytes)
        body.check_result_size(result_bytes)
        bounded = body.bounded(request.model)
        if request.adapter and isinstance(self._engine, AdaptedEngine):
            items = request.items = self._engine.prepare_for(request.adapter, bounded)
        else:
            items = request.items = self._engine.prepare(bounded)
        request.values = [item if isinstance(item, ItemError) else None for item in items]
        request.unanswered = request.values.count(None)


def _body_of(message: Message, model: ModelInfo) -> Body:
    if message.headers.get("task") != (task := task_name(model.kind, model.name)):
        raise UnreadableMessage(f"it names another task, and this queue serves only {task}")
    return message.body(KINDS[model.kind].body)


def _check_version(request: Request, wanted: str, why: str) -> None:
    if wanted != (model := request.model).fingerprint:
        request.pinned = wanted
        message = f"{model.name!r} has the fingerprint {model.fingerprint}; {why} another"
        raise Conflict(message, code="fingerprint_mismatch", param="fingerprint")


def as_failure(request: Request, error: BaseException) -> BusloadError:
    """What a request's caller is told of an error in preparing it."""
    if isinstance(error, BusloadError):
        return detached(error)
    log.error("could not prepare a request: %s", without_text(error), extra={"request_id": request.id})
    return ItemError(f"{type(error).__name__}: {error}")


def check_stock_size(result_bytes: int) -> None:
    if result_bytes > MAX_STOCK_RESULT_BYTES:
        raise RequestTooLarge(
            f"the result takes {math.ceil(result_bytes / 2**20)} MiB, and Celery callers can get at most "
            f"{MAX_STOCK_RESULT_BYTES // 2**20}; split the request, or ask for encoding_format='base64'",
            code="result_too_large",
        )
