"""Server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from fastapi import Response
from starlette.types import Receive, Scope, Send

from busload.errors import BusloadError
from busload.producers.gateway.http.errors import describe
from busload.producers.gateway.http.payloads import encode
from busload.producers.gateway.http.waits import Wait
from busload.wire.json_writer import one_line

KEEP_ALIVE_SECONDS = 15

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def frame(data: bytes, event: bytes | None = None) -> bytes:
    """`data` is JSON on one line, so no caller's text can end a frame or start another."""
    head = b"event: %b\n" % event if event else b""
    return b"%bdata: %b\n\n" % (head, one_line(data))


def error_frame(error: BusloadError, event: bytes | None = None) -> bytes:
    return frame(encode({"error": describe(error)}), event)


class EventStream(Response):
    """Nothing is sent until the first frame is ready, so that an error before it is an HTTP error."""

    def __init__(
        self,
        frames: AsyncGenerator[bytes],
        wait: Wait,
        *,
        error_frame: Callable[[BusloadError], bytes] = error_frame,
    ) -> None:
        super().__init__()
        self._frames, self._wait, self._error_frame = frames, wait, error_frame

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pulse, last = None, b""
        try:
            async with aclosing(self._frames):
                with self._wait:
                    async for frames in self._frames:
                        if pulse is None:
                            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                            pulse = asyncio.create_task(_keep_alive(send))
                        await send({"type": "http.response.body", "body": frames, "more_body": True})
        except BusloadError as error:
            if pulse is None:
                raise
            # OpenAI's clients take a quiet end for success.
            last = self._error_frame(error)
        finally:
            if pulse is not None:
                pulse.cancel()
        await send({"type": "http.response.body", "body": last})


async def _keep_alive(send: Send) -> None:
    """Proxies close a connection that says nothing."""
    while True:
        await asyncio.sleep(KEEP_ALIVE_SECONDS)
        await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})
