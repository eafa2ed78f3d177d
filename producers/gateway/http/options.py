"""The headers that say how to queue a request."""

import hashlib
import re
from typing import NamedTuple

from busload.errors import InvalidRequest
from busload.producers.gateway.http.schemas import TEXT, parameter
from busload.producers.submission import REQUEST_ID

_PRIORITY = {"type": "integer", "minimum": 0, "maximum": 9}
QUEUE_HEADERS = (
    parameter("header", "Idempotency-Key", TEXT, "Calls with the same key and body share one request."),
    parameter("header", "X-Busload-Priority", _PRIORITY, "0 goes first, and is the default."),
    parameter("header", "traceparent", TEXT, "A W3C trace context, which is passed on to the worker."),
)

_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(rb"[ -~]{1,512}")


class QueueOptions(NamedTuple):
    request_id: str | None
    priority: int
    trace: dict[str, str]


_DEFAULTS = QueueOptions(None, 0, {})
_NAMES = frozenset(header["name"].lower().encode() for header in QUEUE_HEADERS)


def read_options(headers: dict[bytes, bytes]) -> QueueOptions:
    if _NAMES.isdisjoint(headers):
        return _DEFAULTS
    key, priority = headers.get(b"idempotency-key"), headers.get(b"x-busload-priority") or b"0"
    if not (len(priority) == 1 and priority.isdigit()):
        raise InvalidRequest("X-Busload-Priority must be 0 (first) to 9", param="X-Busload-Priority")
    return QueueOptions(_request_id(key) if key else None, int(priority), _trace(headers))


def _request_id(key: bytes) -> str:
    """The key itself where it is a safe id, so that its caller can look the request up."""
    text = key.decode("latin-1")
    return text if REQUEST_ID.fullmatch(text) else f"key-{hashlib.sha256(key).hexdigest()[:40]}"


def _trace(headers: dict[bytes, bytes]) -> dict[str, str]:
    """A malformed trace context is dropped, as the W3C asks."""
    parent, state = headers.get(b"traceparent"), headers.get(b"tracestate", b"")
    if not (parent and _TRACEPARENT.fullmatch(parent)):
        return {}
    trace = {"traceparent": parent.decode()}
    return trace | {"tracestate": state.decode()} if _TRACESTATE.fullmatch(state) else trace
