"""A request that has been checked and encoded, and is ready to be admitted."""

import hashlib
import numbers
import os
import re
import sys
from typing import Any

import orjson

from busload.errors import InvalidRequest, RequestTooLarge
from busload.store.admission import Admission
from busload.store.catalog.entries import Catalog
from busload.store.records import Line
from busload.wire.bodies import Body
from busload.wire.json_reader import check_nodes
from busload.wire.lanes import lane_of
from busload.wire.limits import MAX_EXPIRES_SECONDS, MAX_REQUEST_BYTES
from busload.wire.messages import NOTE, encode_message
from busload.wire.models import ModelInfo, kind_of_queue, task_name
from busload.wire.tenants import DEFAULT_TENANT, TENANT_HEADER, Tenant, scoped_id

# Safe as it is in a key, a URL's path, a header, an event and a log line.
REQUEST_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:@=+~-]{0,199}")

# The usual types come first, since checking for an abstract one is slow.
_INTEGERS, _NUMBERS = (int, numbers.Integral), (float, int, numbers.Real)

_spare_ids: list[str] = []
os.register_at_fork(after_in_child=_spare_ids.clear)


class Submission:
    def __init__(
        self,
        body: Body,
        *,
        model: str | None = None,
        request_id: str | None = None,
        priority: int = 0,
        expires: float | None = None,
        headers: dict[str, str] | None = None,
        transient: bool = False,
        note: str = "",
    ) -> None:
        """The id is made here, before anything is sent, so that sending it twice queues it once.

        A `transient` request is released on delivery, so it does not count among its lane's kept results.
        Its `headers` are by default the current trace context.
        One with a `note` retains its message, note and all, for as long as its result.
        """
        _check_options(model, request_id, priority, expires)
        fields = body.as_given()
        try:
            kwargs = orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY)
        except TypeError as error:
            raise InvalidRequest(f"input cannot be sent as JSON: {error}", param="input") from None
        if (size := len(kwargs) + len(note)) > MAX_REQUEST_BYTES:
            raise RequestTooLarge(
                f"the request is {size:,} bytes; the limit is {MAX_REQUEST_BYTES:,}, so split it"
            )
        check_nodes(kwargs)
        if note:
            headers = (headers or {}) | {NOTE: note}
        self.id = request_id or _random_id()
        self._has_random_id = not request_id
        self.body = body
        self.model = model
        self._callers_name = model  # an alias or the default may move before a repeat
        self.priority = int(priority)
        self.expires = None if expires is None else float(expires)
        self.headers = _trace_context() if headers is None else headers
        self.transient = transient
        self.kwargs = kwargs
        # Nobody else can repeat a request whose id is made here and never handed out.
        self.digest = "" if transient and not request_id else _digest(body, fields, retained=bool(note))

    def admission(self, catalog: Catalog, tenant: Tenant) -> Admission:
        """Raises as `Catalog.find` does, or `RequestTooLarge` if this model's result would be."""
        model = catalog.find(self.body.kind, self.model, self.body.fingerprint)
        result_bytes = self.body.expected_result_bytes(model)
        if model.fingerprint is not None:  # until it has loaded, its sizes are guesses, and its worker judges
            self.body.check_result_size(result_bytes)
        queue = model.queue
        task = task_name(model.kind, model.name)
        stored_id = scoped_id(tenant.name, self.id)
        priority = max(self.priority, tenant.top_priority)
        headers = self.headers
        if tenant.name != DEFAULT_TENANT:
            headers = headers | {TENANT_HEADER: tenant.name}
        digest = self.digest and _digest_in(self.digest, queue) + self._name_digest()
        return Admission(
            id=stored_id,
            digest=digest,
            model=model,
            line=Line(lane_of(priority), tenant.name, catalog.queue_of(model)),
            generation=catalog.generation,
            message=encode_message(stored_id, digest, task, queue, priority, self.kwargs, headers),
            items=self.body.item_count,
            tokens=self.body.expected_tokens(model, len(self.kwargs)),
            result_bytes=result_bytes * self.body.result_copies,
            life="transient" if self.transient else "kept",
            expires=self.expires,
            retains=NOTE in self.headers,
            has_random_id=self._has_random_id,
        )

    def repeats(self, digest: str, queue: str, model: ModelInfo | None) -> bool:
        """Whether this is the request that was admitted so. `model` is what its name stands for by now."""
        body, name = digest[:32], digest[32:]
        own = self.digest if name else self._migrated_digest()
        if kind_of_queue(queue) != self.body.kind or body != _digest_in(own, queue):
            return False
        return name == self._name_digest() or (model is not None and model.queue == queue)

    def _migrated_digest(self) -> str:
        """Earlier formats had no name in a digest, and left out `truncate=True`, which was the default."""
        fields = self.body.as_given()
        if fields.get("truncate"):
            del fields["truncate"]
        return _digest(self.body, fields, retained=NOTE in self.headers)

    def _name_digest(self) -> str:
        return _hash(ascii(self._callers_name).encode())[:16]


def _digest(body: Body, fields: dict[str, Any], *, retained: bool) -> str:
    """Tells a repeat from another request under the same id, even one that only retains its message."""
    sorting = 0 if body.is_ordered else orjson.OPT_SORT_KEYS
    canonical = orjson.dumps(body.identity(fields), option=orjson.OPT_SERIALIZE_NUMPY | sorting)
    return _hash(canonical + b"retained" if retained else canonical)


def _digest_in(digest: str, queue: str) -> str:
    return _hash(f"{digest}{queue}".encode())


def _random_id() -> str:
    """Drawn many at a time, since each draw is a system call. Safe from any thread."""
    try:
        return _spare_ids.pop()
    except IndexError:
        drawn, *spare = os.urandom(16 * 64).hex(" ", 16).split()
        _spare_ids.extend(spare)
        return drawn


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _check_options(model: Any, request_id: Any, priority: Any, expires: Any) -> None:
    if not (model is None or isinstance(model, str)):
        raise InvalidRequest(f"model must be a name, not {type(model).__name__}", param="model")
    if not (request_id is None or (isinstance(request_id, str) and REQUEST_ID.fullmatch(request_id))):
        raise InvalidRequest(
            "request_id must be 1 to 200 letters, digits or _.:@=+~- and start with a letter or digit",
            param="request_id",
        )
    if isinstance(priority, bool) or not (isinstance(priority, _INTEGERS) and 0 <= int(priority) <= 9):
        raise InvalidRequest("priority must be a whole number from 0 (first) to 9", param="priority")
    is_number = isinstance(expires, _NUMBERS) and not isinstance(expires, bool)
    if not (expires is None or (is_number and 0 < expires <= MAX_EXPIRES_SECONDS)):
        raise InvalidRequest("expires must be a number of seconds, above 0 and up to a year", param="expires")


def _trace_context() -> dict[str, str]:
    """The caller's W3C trace context. Only a program that has loaded OpenTelemetry can have one."""
    carrier: dict[str, str] = {}
    trace = sys.modules.get("opentelemetry.trace")
    if trace is not None and trace.get_current_span().get_span_context().is_valid:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(carrier)
    return carrier
