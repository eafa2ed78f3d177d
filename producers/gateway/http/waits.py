"""A caller's wait, cut short by its timeout, by a hang-up, or by the gateway's shutdown."""

import asyncio
import time
from typing import Any, cast

from starlette.exceptions import HTTPException
from starlette.types import Receive

from busload.errors import BusloadError, RequestTooLarge, ResultTimeout
from busload.producers.gateway.http.payloads import HungUp

# Listening for a hang-up takes a task. A call that is answered sooner than this never pays for one,
# nor for a timer: one serves all of them.
_UNWATCHED_SECONDS = 0.25


class ShuttingDown(BusloadError):
    code = "shutting_down"


class Waits:
    """All the waits in progress."""

    def __init__(self) -> None:
        self.open: set[Wait] = set()
        self._unwatched: dict[Wait, None] = {}  # oldest first
        self._timer: asyncio.TimerHandle | None = None

    def dismiss(self, *, everyone: bool) -> None:
        for wait in self.open:
            if everyone or wait.resumable:
                wait.end(ShuttingDown("this gateway is shutting down; try again"))

    def add(self, wait: "Wait") -> None:
        self.open.add(wait)
        self._unwatched[wait] = None
        if self._timer is None:
            self._watch_the_slow()

    def remove(self, wait: "Wait") -> None:
        self.open.remove(wait)
        self._unwatched.pop(wait, None)

    def _watch_the_slow(self) -> None:
        self._timer = None
        for wait in list(self._unwatched):
            if (left := wait.began + _UNWATCHED_SECONDS - time.monotonic()) > 0:
                # No sooner than this, or a busy gateway would be back here for each slow call.
                delay = max(left, _UNWATCHED_SECONDS / 4)
                self._timer = asyncio.get_running_loop().call_later(delay, self._watch_the_slow)
                return
            del self._unwatched[wait]
            wait.watch()


class Wait:
    """Like `asyncio.timeout`, but its block ends in `ResultTimeout`, `HungUp` or `ShuttingDown`."""

    def __init__(self, waits: Waits, receive: Receive, seconds: float | None, resumable: bool) -> None:
        self.resumable = resumable
        self._waits, self._receive, self._seconds = waits, receive, seconds
        self._task = cast("asyncio.Task[Any]", asyncio.current_task())
        self._watcher: asyncio.Task[None] | None = None
        self._cause: BusloadError | None = None

    def __enter__(self) -> None:
        self.began = time.monotonic()
        self._waits.add(self)
        if self._seconds is not None and self._seconds < 2 * _UNWATCHED_SECONDS:
            self.watch()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._waits.remove(self)
        if self._watcher is not None:
            self._watcher.cancel()
        if self._cause is not None and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise self._cause from None

    def end(self, cause: BusloadError) -> None:
        if self._cause is None:
            self._cause = cause
            self._task.cancel()

    def watch(self) -> None:
        self._watcher = self._watcher or asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        left = None if self._seconds is None else self.began + self._seconds - time.monotonic()
        try:
            async with asyncio.timeout(left):
                while (await self._receive())["type"] != "http.disconnect":
                    pass
        except TimeoutError:
            message = (
                f"there was no answer within the gateway's --request-timeout of {self._seconds:g} s; "
                "`busload status` shows whether a worker is running, and /v1/requests has no such limit"
            )
            self.end(ResultTimeout(message))
        except HTTPException as refusal:  # a GET with an endless body
            self.end(RequestTooLarge(refusal.detail))
        else:
            self.end(HungUp("the caller hung up"))
