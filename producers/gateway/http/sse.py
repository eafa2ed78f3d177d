"""Server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from fastapi import Response
from fastapi.sse import KEEPALIVE_COMMENT, format_sse_event
from starlette.types import Receive, Scope, Send

from busload.errors import BusloadError
from busload.producers.gateway.http.error_forms import describe
from busload.producers.gateway.http.payloads import encode
from busload.producers.gateway.http.waits import Wait
from busload.wire.json_writer import one_line

KEEP_ALIVE_SECONDS = 15  # proxies close a connection that says nothing

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def frame(data: Any, event: str | None = None) -> bytes:
    return format_sse_event(data_str=one_line(encode(data)).decode(), event=event)


def error_frame(error: BusloadError, event: str | None = None) -> bytes:
    return frame({"error": describe(error)}, event)


class EventStream(Response):
    """Unlike FastAPI's, it sends nothing until its first frame, so an error before that has a status."""

    def __init__(
        self,
        frames: AsyncGenerator[bytes],
        wait: Wait,
        on_error: Callable[[BusloadError], bytes] = error_frame,
    ) -> None:
        super().__init__()
        self._frames, self._wait, self._on_error = frames, wait, on_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keep_alive, last = None, b""
        try:
            async with aclosing(self._frames):
                with self._wait:
                    async for frames in self._frames:
                        if keep_alive is None:
                            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                            keep_alive = asyncio.create_task(_keep_alive(send))
                        await send({"type": "http.response.body", "body": frames, "more_body": True})
        except BusloadError as error:
            if keep_alive is None:
                raise
            last = self._on_error(error)  # OpenAI's clients take a quiet end for success
        finally:
            if keep_alive is not None:
                keep_alive.cancel()
        await send({"type": "http.response.body", "body": last})


async def _keep_alive(send: Send) -> None:
    while True:
        await asyncio.sleep(KEEP_ALIVE_SECONDS)
        await send({"type": "http.response.body", "body": KEEPALIVE_COMMENT, "more_body": True})
