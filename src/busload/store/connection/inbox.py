"""One subscription that wakes all of a client's waiters."""

import asyncio
import secrets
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


class Waiter:
    """One caller's wait for a request to change. Being woken is only a hint to read the request again."""

    __slots__ = ("_future", "_inbox", "_request_id", "_woken", "kind", "on_events", "result_size")

    def __init__(self, inbox: "Inbox", request_id: str, on_events: bool) -> None:
        self.on_events = on_events
        self.kind: str | None = None  # of the request, once that is known
        self.result_size: int | None = None  # if the last notice told of a small, successful result
        self._inbox, self._request_id = inbox, request_id
        self._woken = False
        self._future: asyncio.Future[None] | None = None

    def __enter__(self) -> "Waiter":
        self._inbox.waiters.setdefault(self._request_id, []).append(self)
        return self

    def __exit__(self, *_: object) -> None:
        waiters = self._inbox.waiters[self._request_id]
        waiters.remove(self)
        if not waiters:
            del self._inbox.waiters[self._request_id]

    @property
    def is_waiting(self) -> bool:
        return self._future is not None and not self._future.done()

    def wake(self) -> None:
        self._woken = True
        if self._future is not None and not self._future.done():
            self._future.set_result(None)

    async def wait(self, at_most: float | None) -> None:
        """Return once it has been woken since the last wait, or after `at_most` seconds."""
        if not (self._woken or self._inbox.closed):
            loop = asyncio.get_running_loop()
            self._future = loop.create_future()
            timer = None if at_most is None else loop.call_later(at_most, self.wake)
            try:
                await self._future
            finally:
                if timer is not None:
                    timer.cancel()
        if self._inbox.closed:
            raise BusloadError("the client was closed during the wait; the request goes on", code="closed")
        self._woken = False


class Inbox:
    """A client's channel, on which the scripts tell it which requests have changed."""

    def __init__(self, address: Address, is_known: Callable[[str], Awaitable[bool]]) -> None:
        self.channel = keys.INBOX + secrets.token_hex(8)
        self.waiters: dict[str, list[Waiter]] = {}
        self.closed = False
        self._parked: dict[str, Waiter] = {}  # oldest first
        self._connection = async_socket(address, is_subscriber=True)
        self._is_known = is_known
        self._tasks: list[asyncio.Task[None]] = []

    def waiter(self, request_id: str, *, on_events: bool = False) -> Waiter:
        """Enter the waiter before reading the request: a change may land between the two."""
        if not self._tasks:
            self._tasks = [asyncio.create_task(duty()) for duty in (self._listen, self._watch_for_flush)]
        return Waiter(self, request_id, on_events)

    @property
    def listening(self) -> bool:
        return bool(self._tasks)

    def park(self, request_id: str, waiter: Waiter) -> None:
        """Keep a waiter that has heard all there was since its request was accepted, for a wait to come."""
        self.unpark(request_id)
        self._parked[request_id] = waiter.__enter__()
        if len(self._parked) > _MAX_PARKED:
            self.unpark(next(iter(self._parked)))

    def unpark(self, request_id: str) -> Waiter | None:
        """The request's parked waiter, which misses nothing if it is entered again at once."""
        if waiter := self._parked.pop(request_id, None):
            waiter.__exit__()
        return waiter

    async def close(self) -> None:
        self.closed = True
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        self._wake_all()

    async def _listen(self) -> None:
        pause = 0.0
        while True:
            try:
                await self._send("SUBSCRIBE", self.channel)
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
            awaited = (key for key, waiters in self.waiters.items() if any(w.is_waiting for w in waiters))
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
                for waiter in self.waiters.get(request_id, ()):
                    waiter.result_size = update if isinstance(update, int) else None
                    if waiter.on_events or update != "running":
                        waiter.wake()

    def _wake_all(self) -> None:
        for waiters in self.waiters.values():
            for waiter in waiters:
                waiter.wake()
