"""What every call passes through: the checks of its key, host and size, and then its route."""

import logging
from collections.abc import Sequence

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from busload.errors import BusloadError
from busload.producers.gateway.http import errors
from busload.producers.gateway.http.api import CALLER, Route
from busload.producers.gateway.http.caller import Caller, Gateway
from busload.wire.hosts import AllowedHosts
from busload.wire.limits import MAX_REQUEST_BYTES

log = logging.getLogger(__name__)

_FASTAPI_PAGES = ("/docs", "/openapi.json")


class Guard:
    """Stands before FastAPI, and takes a call past it if the route reads its own body.

    FastAPI's middleware, router and dependency solver cost as much as queueing a request does.
    """

    def __init__(self, app: ASGIApp, routes: Sequence[Route], gateway: Gateway, hosts: AllowedHosts) -> None:
        self._app = app
        self._gateway = gateway
        self._hosts = hosts
        self._routes = {(route.method, route.path): route for route in routes}
        public = [*_FASTAPI_PAGES, *(route.path for route in routes if route.public)]
        self._public = {*public, *(f"{path}/" for path in public)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        method, path, headers = scope["method"], scope["path"], dict(scope["headers"])
        route = self._routes.get((method, path))
        max_bytes = route.max_bytes if route else MAX_REQUEST_BYTES
        if b"content-length" not in headers:
            receive = _limited(receive, max_bytes)
        caller = Caller(self._gateway, headers, scope, receive, send)
        is_public = path in self._public and method in ("GET", "HEAD")
        try:
            if not is_public:
                await caller.authenticate()
            if not self._gateway.keyring.required:
                self._refuse_other_sites(headers, is_public)
            _check_size(int(headers.get(b"content-length", 0)), max_bytes)
            if route and route.body:
                scope["route"] = route
                app = await route.handler(caller)
            else:
                scope[CALLER] = caller
                app = self._app
            await app(scope, receive, caller.send)
        except Exception as error:
            if not isinstance(error, errors.EXPECTED):
                log.exception("a call failed", extra={"request_id": caller.request_id})
            if not caller.has_reply_begun:
                reply = await errors.handle(caller, error)
                await reply(scope, receive, caller.send)

    def _refuse_other_sites(self, headers: dict[bytes, bytes], is_public: bool) -> None:
        """Loopback is no barrier to a web page that is open in a browser on this machine."""
        if headers.get(b"sec-fetch-site") == b"cross-site" and not is_public:
            why = "another site's page may call this gateway only if it has BUSLOAD_API_KEY set"
            raise BusloadError(why, code="cross_site_request")
        if not self._hosts.allow(headers.get(b"host", b"").decode("latin-1")):
            why = "this gateway does not go by that name; add it to --allowed-hosts, or set BUSLOAD_API_KEY"
            raise BusloadError(why, code="cross_site_request")


def _limited(receive: Receive, max_bytes: int) -> Receive:
    """A chunked body declares no length, so it is counted as it comes."""
    size = 0

    async def receive_within_limit() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        _check_size(size, max_bytes)
        return message

    return receive_within_limit


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:  # FastAPI's parsers would turn any other exception into a 400
        raise HTTPException(413, f"the body is over the limit of {max_bytes:,} bytes; split it")
