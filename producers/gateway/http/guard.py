"""What every call passes through: its key, host and size, and the reply's tags and count."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from busload.errors import BusloadError, RequestTooLarge
from busload.producers.gateway.http.errors import error_reply
from busload.producers.gateway.http.keyring import Keyring
from busload.producers.session import Session
from busload.wire.hosts import AllowedHosts
from busload.wire.limits import MAX_REQUEST_BYTES
from busload.wire.results import Timing
from busload.wire.tenants import DEFAULT_TENANT

log = logging.getLogger(__name__)

REQUEST_ID = b"x-request-id"
FINGERPRINT = b"x-busload-fingerprint"

# Every other path needs a key once keys are in use, so a new route is guarded without asking.
_OPEN = ("/health", "/ready", "/metrics", "/docs", "/openapi.json")
OPEN_PATHS = frozenset({*_OPEN, *(f"{path}/" for path in _OPEN)})

_VISIBLE = bytes(byte if ord("!") <= byte <= ord("~") else ord("_") for byte in range(256))
_HEADERS, _TAGS, _SESSION = "busload.headers", "busload.tags", "busload.session"


def session_of(request: Request) -> Session:
    """The caller's session. It is a route's only way to the queue, so no route can reach another tenant's."""
    session: Session = request.scope[_SESSION]
    return session


def is_operator(request: Request) -> bool:
    """Whether the caller may see every tenant: it has a key of the default one, or needs none."""
    return _SESSION in request.scope and session_of(request).tenant.name == DEFAULT_TENANT


def headers_of(request: Request) -> dict[bytes, bytes]:
    """The call's headers, by their names in lower case."""
    headers: dict[bytes, bytes] = request.scope[_HEADERS]
    return headers


def tag(request: Request, header: bytes, value: str | None) -> None:
    """Put a header on the reply, whether that turns out to be an answer or an error."""
    if value:
        request.scope[_TAGS][header] = value.encode().translate(_VISIBLE)


def tag_timing(request: Request, timing: Timing | None) -> None:
    """Say in `Server-Timing` how long the request waited, and how long the model worked on it."""
    if timing:
        durations = b"queue;dur=%.2f, compute;dur=%.2f" % (timing.queue_ms, timing.compute_ms)
        request.scope[_TAGS][b"server-timing"] = durations


class Guard:
    """Plain ASGI: Starlette's request middleware costs a task a call, and hides hang-ups from the routes."""

    def __init__(
        self,
        app: ASGIApp,
        keyring: Keyring,
        hosts: AllowedHosts,
        body_limits: Mapping[str, int],
        count: Callable[[str, int], None],
    ) -> None:
        self._app = app
        self._keyring = keyring
        self._hosts = hosts
        self._body_limits = body_limits
        self._count = count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = scope[_HEADERS] = dict(scope["headers"])
        tags: dict[bytes, bytes] = scope.setdefault(_TAGS, {})
        started = False

        async def send_tagged(message: Message) -> None:
            nonlocal started
            if not started:
                started = True
                if REQUEST_ID not in tags:
                    tags[REQUEST_ID] = os.urandom(16).hex().encode()
                message["headers"] = [*message["headers"], *tags.items()]
                self._count(getattr(scope.get("route"), "path", "unmatched"), message["status"])
            await send(message)

        limit = self._body_limits.get(scope["path"], MAX_REQUEST_BYTES)
        if b"content-length" not in headers:
            receive = _limited(receive, limit)
        try:
            app = await self._app_or_refusal(scope, headers, limit)
            await app(scope, receive, send_tagged)
        except Exception:
            log.exception("a call failed", extra={"request_id": tags.get(REQUEST_ID, b"").decode() or None})
            if not started:
                bug = BusloadError("the gateway failed; its log says where", code="internal_error")
                await error_reply(bug, scope["path"])(scope, receive, send_tagged)

    async def _app_or_refusal(self, scope: Scope, headers: dict[bytes, bytes], limit: int) -> ASGIApp:
        path, authorization = scope["path"], headers.get(b"authorization", b"")
        if path == "/metrics":
            with suppress(BusloadError):  # it shows less to a caller with no key
                scope[_SESSION] = await self._keyring.session_for(authorization)
        elif path not in OPEN_PATHS and (scope["method"], path) != ("GET", "/"):
            try:
                scope[_SESSION] = await self._keyring.session_for(authorization)
            except BusloadError as refusal:
                return error_reply(refusal, path)
            # Loopback is no barrier to a web page that is open in a browser on this machine.
            if not self._keyring.required and headers.get(b"sec-fetch-site") == b"cross-site":
                message = "another site's page may call this gateway only if it has BUSLOAD_API_KEY set"
                return error_reply(BusloadError(message, code="cross_site_request"), path)
        if not (self._keyring.required or self._hosts.allow(headers.get(b"host", b"").decode("latin-1"))):
            message = (
                "this gateway does not go by that name; add it to --allowed-hosts, or set BUSLOAD_API_KEY"
            )
            return error_reply(BusloadError(message, code="cross_site_request"), path)
        if int(headers.get(b"content-length", 0)) > limit:
            return error_reply(RequestTooLarge(_too_large(limit)), path)
        return self._app


def _limited(receive: Receive, limit: int) -> Receive:
    size = 0

    async def receive_within_limit() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > limit:
            raise HTTPException(413, _too_large(limit))  # the one exception that FastAPI's parsers let by
        return message

    return receive_within_limit


def _too_large(limit: int) -> str:
    return f"the body is over the limit of {limit:,} bytes; split it"
