"""The blocking client: the asyncio one, run on a daemon thread with one event loop a process."""

import asyncio
import os
import selectors
import sys
import threading
from collections.abc import AsyncGenerator, Coroutine, Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

from pydantic import BaseModel

from busload.errors import BusloadError
from busload.kinds.generate import Chunk
from busload.producers.client.asynchronous import AsyncClient, AsyncHandle, completions
from busload.producers.client.methods import Methods
from busload.wire.bodies import Body
from busload.wire.results import Status

R = TypeVar("R")

# By process id: a forked child has its parent's loop, but not the thread that ran it.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
# Python 3.12 starts no thread in an atexit hook, so there the caller runs the loop.
_threadless: set[asyncio.AbstractEventLoop] = set()
_THREAD_NAME = "busload-client"


class Handle(Generic[R]):
    """A request, by its id. It holds nothing in Redis, and any process can make another."""

    def __init__(self, handle: AsyncHandle[R]) -> None:
        self.id = handle.id
        self._handle = handle

    def __repr__(self) -> str:
        return f"Handle({self.id!r})"

    def status(self) -> Status:
        """Raises `UnknownRequest` if Redis has no such id."""
        return _run(self._handle.status())

    def result(self, timeout: float | None = None) -> R:
        """Wait for the result, through any Redis outage.

        Raises `RequestFailed`, `RequestCancelled` or `RequestExpired` as it ended, or `ResultTimeout`.
        """
        return _run(self._handle.result(timeout))

    def cancel(self) -> bool:
        """Cancel it, queued or running. False if it had already ended in some other way."""
        return _run(self._handle.cancel())

    def forget(self) -> bool:
        """Delete its result from Redis now, to make room for others. False if it is open or unknown."""
        return _run(self._handle.forget())

    def stream(self, offset: int = 0, *, timeout: float | None = None) -> Iterator[Chunk]:
        """A generation's chunks after the first `offset`, however late this is called.

        Ends by raising whatever `result` would. `timeout` bounds each wait for more.
        """
        return _iterate(self._handle._stream(offset, timeout))


class Client(Methods):
    """Submits requests and waits for them, on a few Redis connections. Safe across threads and forks.

    `url` defaults to BUSLOAD_REDIS_URL. A call keeps trying Redis for `redis_timeout` seconds.
    With a `tenant`, it acts as that tenant, and sees only its requests.
    """

    def __init__(
        self, url: str | None = None, *, redis_timeout: float = 10.0, tenant: str | None = None
    ) -> None:
        self._client = AsyncClient(url, redis_timeout=redis_timeout, tenant=tenant)

    def __repr__(self) -> str:
        return f"Client({str(self._client._address)!r})"

    def handle(self, request_id: str, *, response_format: type[BaseModel] | None = None) -> Handle[Any]:
        """A handle on a request that any process submitted. `response_format` is the model for `parsed`."""
        return Handle(self._client.handle(request_id, response_format=response_format))

    def as_completed(self, handles: Iterable[Handle[R]], timeout: float | None = None) -> Iterator[Handle[R]]:
        """Each handle as its request ends, in whatever way. `timeout` bounds the whole wait."""
        listed = list(handles)
        positions = _iterate(completions([handle._handle for handle in listed], timeout))
        return (listed[position] for position in positions)

    def close(self) -> None:
        """Close the connections. Requests that were submitted go on."""
        if _can_wait():  # or else they close when the client is collected
            _run(self._client.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, body: type[Body], arguments: dict[str, Any]) -> Handle[Any]:
        return Handle(_run(self._client._submit(body, arguments)))


def _loop() -> asyncio.AbstractEventLoop:
    if loop := _loops.get(os.getpid()):
        return loop
    # Unlike epoll, poll keeps no state in the kernel that a forked child would share and could disturb.
    fresh = asyncio.SelectorEventLoop(selectors.PollSelector())
    # No lock, since a fork could copy one that is held: the first thread to get here wins.
    if (loop := _loops.setdefault(os.getpid(), fresh)) is fresh:
        try:
            threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True).start()
        except RuntimeError:
            _threadless.add(loop)
    else:
        fresh.close()
    return loop


def _can_wait() -> bool:
    """A finaliser may run after the loop's thread has been stopped, or on that very thread."""
    return not sys.is_finalizing() and threading.current_thread().name != _THREAD_NAME


def _run(work: Coroutine[Any, Any, R]) -> R:
    if not _can_wait():
        work.close()
        raise BusloadError("a finaliser cannot wait for Redis; make this call earlier", code="closed")
    if (loop := _loop()) in _threadless:
        return loop.run_until_complete(work)
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


def _iterate(arrivals: AsyncGenerator[list[R]]) -> Iterator[R]:
    """Flatten a generator of lists, crossing threads once a list. If it is abandoned, the loop closes it."""

    async def fetch() -> list[R] | None:
        return await anext(arrivals, None)

    while (values := _run(fetch())) is not None:
        yield from values
