"""One subscription that wakes all of a client's waiting callers."""

import asyncio
import secrets
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress

import orjson

from busload.errors import BusloadError
from busload.store import keys
from busload.store.connection.address import Address
from busload.store.connection.diagnosis import REDIS_ERRORS
from busload.store.connection.sockets import async_socket

_PING_SECONDS = 3.0
_FLUSH_CHECK_SECONDS = 2.0
_MAX_PARKED = 2048


class Watch:
    """One caller's news of a request, while it is entered. News is only a hint to read the request again."""

    __slots__ = ("_due", "_future", "_has_news", "_inbox", "kind", "on_events", "request_id", "result_size")

    def __init__(self, inbox: "Inbox", request_id: str, on_events: bool) -> None:
        self.request_id, self.on_events = request_id, on_events
        self.kind: str | None = None  # of the request, once that is known
        self.result_size: int | None = None  # if the last notice told of a small, successful result
        self._inbox = inbox
        self._has_news = False
        self._due: float | None = None
        self._future: asyncio.Future[None] | None = None

    def __enter__(self) -> "Watch":
        self._inbox.watches.setdefault(self.request_id, []).append(self)
        return self

    def __exit__(self, *_: object) -> None:
        watches = self._inbox.watches[self.request_id]
        watches.remove(self)
        if not watches:
            del self._inbox.watches[self.request_id]

    @property
    def is_waiting(self) -> bool:
        return self._future is not None and not self._future.done()

    def wake(self) -> None:
        self._has_news = True
        if self._future is not None and not self._future.done():
            self._future.set_result(None)

    def look_again_in(self, seconds: float | None) -> None:
        """The request may change by then with no notice, as when it expires."""
        self._due = None if seconds is None else time.monotonic() + seconds

    async def changed(self) -> None:
        """Return once there has been news since the last call, or it is time to look again."""
        if not (self._has_news or self._inbox.closed):
            loop = asyncio.get_running_loop()
            self._future = loop.create_future()
            timer = None if self._due is None else loop.call_later(self._due - time.monotonic(), self.wake)
            try:
                await self._future
            finally:
                if timer is not None:
                    timer.cancel()
        if self._inbox.closed:
            raise BusloadError("the client was closed during the wait; the request goes on", code="closed")
        self._has_news = False


class Inbox:
    """A client's channel, on which the scripts tell it which requests have changed."""

    def __init__(self, address: Address, is_known: Callable[[str], Awaitable[bool]]) -> None:
        self.name = secrets.token_hex(8)
        self.watches: dict[str, list[Watch]] = {}
        self.closed = False
        self._parked: OrderedDict[str, Watch] = OrderedDict()  # oldest first
        self._connection = async_socket(address, is_subscriber=True)
        self._is_known = is_known
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def listening(self) -> bool:
        return bool(self._tasks)

    def watch(self, request_id: str, *, on_events: bool = False) -> Watch:
        """Enter it before reading the request: a change may land between the two."""
        if not self._tasks:
            self._tasks = [asyncio.create_task(duty()) for duty in (self._listen, self._watch_for_flush)]
        return Watch(self, request_id, on_events)

    def park(self, watch: Watch) -> None:
        """Keep a watch that has heard all there was since its request was accepted, for a wait to come."""
        self._unpark(watch.request_id)
        self._parked[watch.request_id] = watch.__enter__()
        if len(self._parked) > _MAX_PARKED:
            self._unpark(next(iter(self._parked)))

    def resume(self, request_id: str) -> Watch:
        """The request's parked watch, which misses nothing if it is entered at once; or one that has news."""
        if not (watch := self._unpark(request_id)):
            watch = self.watch(request_id)
            watch.wake()
        return watch

    async def close(self) -> None:
        self.closed = True
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        self._wake_all()

    def _unpark(self, request_id: str) -> Watch | None:
        if watch := self._parked.pop(request_id, None):
            watch.__exit__()
        return watch

    async def _listen(self) -> None:
        pause = 0.0
        while True:
            try:
                await self._send("SUBSCRIBE", keys.INBOX + self.name)
                pause = 0.0
                self._wake_all()  # whatever was published before now is lost
                while True:
                    reply = await self._connection.read_response(timeout=_PING_SECONDS)
                    self._deliver(reply or await self._send("PING"))
            except REDIS_ERRORS:
                self._wake_all()
            finally:
                await self._connection.disconnect(nowait=True)
            await asyncio.sleep(pause)
            pause = min(1.0, pause * 2 + 0.05)

    async def _watch_for_flush(self) -> None:
        """A Redis that is flushed sends no notice. But it forgets every request, so one tells for all."""
        while True:
            await asyncio.sleep(_FLUSH_CHECK_SECONDS)
            awaited = (key for key, watches in self.watches.items() if any(w.is_waiting for w in watches))
            with suppress(BusloadError):
                if (oldest := next(awaited, None)) and not await self._is_known(oldest):
                    self._wake_all()

    async def _send(self, *command: str) -> list[bytes]:
        async with asyncio.timeout(_PING_SECONDS):
            await self._connection.send_command(*command)
            reply: list[bytes] = await self._connection.read_response()
            return reply

    def _deliver(self, reply: list[bytes]) -> None:
        if reply[0] == b"message":
            for request_id, update in orjson.loads(reply[2]).items():
                for watch in self.watches.get(request_id, ()):
                    watch.result_size = update if isinstance(update, int) else None
                    if watch.on_events or update != "running":
                        watch.wake()

    def _wake_all(self) -> None:
        for watches in self.watches.values():
            for watch in watches:
                watch.wake()
