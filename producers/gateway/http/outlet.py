"""Sends a whole reply in one write. Uvicorn would check each header, and write the head and body apart."""

from collections.abc import Awaitable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle


class Outlet:
    """The app of one call, with a `send` of ours. Uvicorn's still has streams and every unusual case."""

    __slots__ = ("_app", "_cycle", "_start")

    def __init__(self, app: ASGIApp, cycle: RequestResponseCycle) -> None:
        self._app, self._cycle = app, cycle
        self._start: Any = None  # held back until the first part of the body

    def __call__(self, scope: Scope, receive: Receive, _: object) -> Awaitable[None]:
        return self._app(scope, receive, self._send)

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            return
        cycle, start, self._start = self._cycle, self._start, None
        is_whole = start and message.get("body") and not message.get("more_body")
        is_usual = cycle.keep_alive and not (cycle.disconnected or cycle.flow.write_paused)
        if is_whole and is_usual and cycle.scope["method"] != "HEAD":
            headers = b"\r\n".join(map(b": ".join, cycle.default_headers + start["headers"]))
            cycle.response_started = cycle.response_complete = True
            cycle.transport.writelines(
                (STATUS_LINE[start["status"]] + headers + b"\r\n\r\n", message["body"])
            )
            cycle.message_event.set()
            cycle.on_response()
            return
        if start:
            await cycle.send(start)
        await cycle.send(message)  # type: ignore[arg-type]
