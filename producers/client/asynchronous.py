"""The asyncio client. The blocking one is this, run on a thread of its own."""

import asyncio
import math
import os
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Iterable
from contextlib import aclosing, suppress
from typing import Any, Generic, Self, TypeVar, cast

from pydantic import BaseModel

from busload.errors import ConfigurationError, InvalidRequest, ResultTimeout, UnknownRequest
from busload.kinds import KINDS
from busload.kinds.generate import Chunk, GenerateResult, read_chunk
from busload.kinds.generate.answers import parsed_into
from busload.kinds.generate.constraints import is_model
from busload.producers.client.methods import Methods
from busload.producers.session import Session
from busload.producers.submission import Submission
from busload.store.connection.address import Address
from busload.wire.bodies import Body
from busload.wire.results import Snapshot, Status
from busload.wire.tenants import checked_name

R = TypeVar("R")
T = TypeVar("T")

Sessions = dict[tuple[int, asyncio.AbstractEventLoop], Session]

# A forked child must never touch its parent's connections, not even to collect them.
_inherited: list[Session] = []


class AsyncHandle(Generic[R]):
    """A request, by its id. It holds nothing in Redis, and any process can make another."""

    def __init__(self, client: "AsyncClient", request_id: str, response_format: object = None) -> None:
        self.id = request_id
        self._model = response_format if is_model(response_format) else None
        self._client = client
        self._final: Snapshot | None = None

    def __repr__(self) -> str:
        return f"AsyncHandle({self.id!r})"

    async def status(self) -> Status:
        """Raises `UnknownRequest` if Redis has no such id."""
        return (self._final or await self._client._session().read(self.id)).status

    async def result(self, timeout: float | None = None) -> R:
        """Wait for the result, through any Redis outage.

        Raises `RequestFailed`, `RequestCancelled` or `RequestExpired` as it ended, or `ResultTimeout`.
        """
        if timeout == 0 and (await self.status()) not in ("queued", "running"):
            timeout = None
        snapshot = await _within(timeout, self._wait(), f"request {self.id} was not done")
        if snapshot.kind not in KINDS:
            snapshot.result()  # raises if it ended with no result, as one that has no kind did
            raise ConfigurationError(f"request {self.id} is of the kind {snapshot.kind!r}; upgrade busload")
        result = KINDS[snapshot.kind].decode(snapshot)
        if self._model and isinstance(result, GenerateResult):
            result = parsed_into(self._model, result)
        return cast(R, result)

    async def cancel(self) -> bool:
        """Cancel it, queued or running. False if it had already ended in some other way."""
        return await self._client._session().cancel(self.id) == "cancelled"

    async def forget(self) -> bool:
        """Delete its result from Redis now, to make room for others. False if it is open or unknown."""
        return await self._client._session().forget(self.id)

    async def stream(self, offset: int = 0, *, timeout: float | None = None) -> AsyncIterator[Chunk]:
        """A generation's chunks after the first `offset`, however late this is called.

        Ends by raising whatever `result` would. `timeout` bounds each wait for more.
        """
        async with aclosing(self._stream(offset, timeout)) as arrivals:
            async for chunks in arrivals:
                for chunk in chunks:
                    yield chunk

    async def _stream(self, offset: int, timeout: float | None) -> AsyncGenerator[list[Chunk]]:
        if not (isinstance(offset, int) and 0 <= offset < 2**31):
            raise InvalidRequest("offset must be a whole number, 0 or more", param="offset")
        async with aclosing(self._client._session().follow(self.id, offset)) as snapshots:
            while True:
                snapshot = await _within(timeout, anext(snapshots), f"request {self.id} sent nothing")
                if snapshot.kind in KINDS and not KINDS[snapshot.kind].streams:
                    raise InvalidRequest(
                        f"only a generation streams, and this is {snapshot.kind}; use result()"
                    )
                yield list(map(read_chunk, snapshot.offsets, snapshot.events))
                if snapshot.final:
                    snapshot.result()
                    return

    async def _wait(self) -> Snapshot:
        session = self._client._session()
        self._final = self._final or await session.through_outages(lambda: session.wait(self.id))
        return self._final


class AsyncClient(Methods):
    """Submits requests and waits for them, on a few Redis connections for each event loop that uses it.

    `url` defaults to BUSLOAD_REDIS_URL. A call keeps trying Redis for `redis_timeout` seconds.
    With a `tenant`, it acts as that tenant, and sees only its requests.
    """

    def __init__(
        self, url: str | None = None, *, redis_timeout: float = 10.0, tenant: str | None = None
    ) -> None:
        self._tenant = checked_name(tenant)
        self._address = Address.parse(url)
        self._patience = redis_timeout
        self._sessions: Sessions = {}
        weakref.finalize(self, _close_soon, self._sessions).atexit = False

    def __repr__(self) -> str:
        return f"AsyncClient({str(self._address)!r})"

    def handle(self, request_id: str, *, response_format: type[BaseModel] | None = None) -> AsyncHandle[Any]:
        """A handle on a request that any process submitted. `response_format` is the model for `parsed`."""
        return AsyncHandle(self, request_id, response_format)

    async def as_completed(
        self, handles: Iterable[AsyncHandle[R]], timeout: float | None = None
    ) -> AsyncIterator[AsyncHandle[R]]:
        """Each handle as its request ends, in whatever way. `timeout` bounds the whole wait."""
        listed = list(handles)
        async with aclosing(completions(listed, timeout)) as arrivals:
            async for positions in arrivals:
                for position in positions:
                    yield listed[position]

    async def close(self) -> None:
        """Close this event loop's connections. Requests that were submitted go on."""
        if session := self._sessions.pop((os.getpid(), asyncio.get_running_loop()), None):
            await session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _submit(self, body: type[Body], arguments: dict[str, Any]) -> AsyncHandle[Any]:
        block = arguments.pop("block", False)
        if not isinstance(block, int | float):
            raise InvalidRequest("block must be True, False or a number of seconds", param="block")
        options = {name: arguments.pop(name, None) for name in ("model", "request_id", "priority", "expires")}
        given = {name: value for name, value in options.items() if value is not None}
        submission = Submission(body.parse(arguments), **given)
        await self._session().submit(submission, block=math.inf if block is True else block)
        return AsyncHandle(self, submission.id, arguments.get("response_format"))

    def _session(self) -> Session:
        key = os.getpid(), asyncio.get_running_loop()
        if key not in self._sessions:
            for pid, loop in list(self._sessions):
                if pid == key[0] and loop.is_closed():
                    self._sessions.pop((pid, loop), None)
            self._sessions[key] = Session(self._address, self._patience, tenant=self._tenant)
        return self._sessions[key]


async def completions(handles: list[AsyncHandle[R]], timeout: float | None) -> AsyncGenerator[list[int]]:
    """The positions of the handles that have ended, as many at a time as there are."""
    loop = asyncio.get_running_loop()
    give_up = None if timeout is None else loop.time() + timeout
    ended: asyncio.Queue[asyncio.Task[Snapshot]] = asyncio.Queue()
    waits = {asyncio.create_task(handle._wait()): position for position, handle in enumerate(handles)}
    for wait in waits:
        wait.add_done_callback(ended.put_nowait)
    try:
        while waits:
            left = None if give_up is None else give_up - loop.time()
            done = [
                await _within(left, ended.get(), f"{len(waits)} of {len(handles)} requests were not done")
            ]
            done += [ended.get_nowait() for _ in range(ended.qsize())]
            for wait in done:
                with suppress(UnknownRequest):  # that handle's own `result` will say so
                    wait.result()
            yield [waits.pop(wait) for wait in done]
    finally:
        for wait in waits:
            if not wait.cancel() and not wait.cancelled():
                wait.exception()


async def _within(timeout: float | None, work: Awaitable[T], complaint: str) -> T:
    try:
        async with asyncio.timeout(timeout):
            return await work
    except TimeoutError:
        raise ResultTimeout(
            f"{complaint} in time; `busload status` shows whether a worker is running"
        ) from None


def _close_soon(sessions: Sessions) -> None:
    for (pid, loop), session in sessions.items():
        if pid != os.getpid():
            _inherited.append(session)
        elif loop.is_running():
            asyncio.run_coroutine_threadsafe(session.close(), loop)
