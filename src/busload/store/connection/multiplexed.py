"""One asyncio connection that any number of callers share."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import NoScriptError, OutOfMemoryError, ResponseError

from busload.errors import BusloadError, RedisUnavailable
from busload.store import scripts
from busload.store.connection.address import Address
from busload.store.connection.diagnosis import REDIS_ERRORS, diagnose, is_read_only
from busload.store.connection.outages import OutageLog
from busload.store.connection.primary import watch_of
from busload.store.connection.replicas import WAIT_SECONDS, Replicas
from busload.store.connection.sockets import async_socket, pipeline
from busload.store.scripts import KeyCommand, Script, Words, transaction

# Redis does nothing else during a script, so each stays short.
_MAX_CALLS = 128
_MAX_BYTES = 2**20
# The slowest link that is allowed for: 10 Mbit/s.
_MIN_BYTES_PER_SECOND = 1_250_000
_FIRST_CONTACT_SECONDS = 1.0


@dataclass(slots=True)
class _Call:
    script: Script | KeyCommand | None  # None if the entry is a command of its own
    entry: Any
    value: bytes | None
    size: int  # of its value, and of its reply where that is known to be large
    reply: asyncio.Future[Any]
    began: float
    is_awaited: bool = True
    failures: int = 0
    sent: bool = False  # noted only with `min_replicas`

    def resolve(self, reply: Any) -> None:
        if not self.reply.done():
            self.reply.set_result(reply)

    def reject(self, error: Exception) -> None:
        if not self.is_awaited:
            self.reply.cancel()
        elif not self.reply.done():
            self.reply.set_exception(error)

    def should_retry(self, seconds: float) -> bool:
        """Count a failure. One proves little: the socket may have gone stale, or this loop been blocked."""
        self.failures += 1
        return self.failures < 2 or time.monotonic() - self.began < seconds


@dataclass(slots=True)
class _Run:
    """The calls that one command makes."""

    script: Script | KeyCommand | None
    calls: list[_Call]
    values: list[bytes]

    def command(self) -> tuple[Any, ...]:
        entries = [call.entry for call in self.calls]
        return self.script.command(entries, self.values) if self.script else tuple(entries[0])


def _runs_of(calls: list[_Call]) -> list[_Run]:
    # In the order of a request's life, so that no call overtakes an earlier one about the same request.
    groups: dict[Script | KeyCommand | None, list[_Call]] = {
        script: [] for script in (scripts.ADMIT, scripts.CANCEL, scripts.READ, None)
    }
    for call in calls:
        groups.setdefault(call.script, []).append(call)
    plain = [_Run(None, [call], []) for call in groups.pop(None)]
    return [
        _Run(script, group, [call.value for call in group if call.value is not None])
        for script, group in groups.items()
        if group
    ] + plain


class MultiplexedConnection:
    """Calls that arrive while one is in flight leave together, with one run of each script.

    A script used here takes a list of entries and gives a reply for each, and is safe to run twice: through
    an outage, a call is repeated for `patience` seconds before it raises `RedisUnavailable`.
    With `logs`, it says when an outage begins and ends. What the connection `beside` it is carrying takes
    the same link and the same Redis, so that adds to the time allowed here.
    """

    def __init__(
        self,
        address: Address,
        patience: float,
        *,
        logs: bool = False,
        beside: "MultiplexedConnection | None" = None,
    ) -> None:
        self.has_connected = False
        self._address = address
        self._beside = beside
        self._bytes_in_flight = 0
        self._patience = patience
        self._connection = async_socket(address)
        self._replicas = Replicas(address, self._connection, logs=logs) if address.min_replicas != 0 else None
        self._calls: deque[_Call] = deque()
        self._sender: asyncio.Task[None] | None = None
        self._outage = OutageLog("Redis is back") if logs else None

    @property
    def busy(self) -> bool:
        return not (self._sender is None or self._sender.done())

    def call(
        self,
        script: Script | KeyCommand | None,
        entry: Any,
        value: bytes | None = None,
        *,
        reply_bytes: int = 0,
    ) -> asyncio.Future[Any]:
        reply = asyncio.get_running_loop().create_future()
        size = len(value or b"") + reply_bytes
        self._calls.append(_Call(script, entry, value, size, reply, time.monotonic()))
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_all())
        return reply

    def call_plain(self, command: Words, *, reply_bytes: int = 0) -> asyncio.Future[Any]:
        return self.call(None, command, reply_bytes=reply_bytes)

    def query(self, *commands: Words) -> asyncio.Future[list[Any]]:
        """As `Connection.query`."""
        return self.call(scripts.QUERY, transaction(*commands))

    def call_and_forget(self, script: Script | KeyCommand, entry: Any) -> None:
        self.call(script, entry)
        self._calls[-1].is_awaited = False

    async def close(self) -> None:
        """Finish the calls that were made, and disconnect."""
        if self._sender is not None:
            await self._sender
        await self._connection.disconnect(nowait=True)

    async def _send_all(self) -> None:
        while calls := self._next_calls():
            self._bytes_in_flight = sum(call.size for call in calls)
            size = self._bytes_in_flight + (self._beside._bytes_in_flight if self._beside else 0)
            try:
                if self._replicas:
                    await self._send_replicated(calls, self._replicas, size)
                else:
                    async with asyncio.timeout(self._patience / 2 + size / _MIN_BYTES_PER_SECOND):
                        await self._send(calls, _Call.resolve)
                self.has_connected = True
                if self._outage:
                    self._outage.note_success()
            except REDIS_ERRORS as error:
                await self._connection.disconnect(nowait=True)
                if is_read_only(error) or isinstance(error, RedisConnectionError):
                    watch_of(self._address).suspect_failover()
                self._retry_or_fail(calls, diagnose(error, self._address))
                await asyncio.sleep(0.05 if calls[0].failures > 1 else 0)
            except Exception as error:
                # Nobody awaits this task, so a bug here must reach the callers or they would hang.
                await self._connection.disconnect(nowait=True)
                for call in calls:
                    call.reject(error)
        self._bytes_in_flight = 0

    def _next_calls(self) -> list[_Call]:
        calls: list[_Call] = []
        size = 0
        while self._calls and len(calls) < _MAX_CALLS and size < _MAX_BYTES:
            call = self._calls.popleft()
            if not call.reply.done():
                calls.append(call)
                size += call.size
        return calls

    async def _send_replicated(self, calls: list[_Call], replicas: Replicas, size: int) -> None:
        """Send calls, and wait once for all of them. Those that too few replicas get are sent again."""
        transfer = size / _MIN_BYTES_PER_SECOND
        held: list[tuple[_Call, Any]] = []
        unconfirmed: list[_Call] = []

        def hold(call: _Call, reply: Any) -> None:
            if call.script and call.script.replicated:
                held.append((call, reply))
            else:
                call.resolve(reply)

        async with asyncio.timeout(self._patience / 2 + 2 * (WAIT_SECONDS + transfer)):
            # An admission cannot be taken back, so none is sent while replicas are known to be missing.
            admissions = [call for call in calls if call.script is scripts.ADMIT]
            if admissions and not (replicas.kept_up_just_now or await replicas.wait(WAIT_SECONDS)):
                unconfirmed = admissions
                calls = [call for call in calls if call.script is not scripts.ADMIT]
            for call in calls:
                call.sent = True
            await self._send(calls, hold)
            if held and not await replicas.wait(WAIT_SECONDS + transfer):
                unconfirmed += [call for call, _ in held]
                held.clear()
        for call, reply in held:
            call.resolve(reply)
        for call in reversed(unconfirmed):
            if call.should_retry(self._patience):
                self._calls.appendleft(call)
            elif not call.reply.done():
                request_id = call.entry[1][0] if call.script is scripts.ADMIT else None
                call.reject(replicas.refusal(request_id, sent=call.sent))

    async def _send(self, calls: list[_Call], answer: Callable[[_Call, Any], None]) -> None:
        """In one round trip, unless a script must be loaded or Redis is full."""
        runs = _runs_of(calls)
        while runs:
            for reply in await pipeline(self._connection, [run.command() for run in runs]):
                if isinstance(reply, ResponseError):
                    await self._prepare_to_repeat(runs[0], reply)
                    break  # and those after it run again too, so that they keep their order
                run = runs.pop(0)
                has_a_reply_for_each = run.script and isinstance(reply, list)
                for place, call in enumerate(run.calls):
                    answer(call, reply[place] if has_a_reply_for_each else reply)

    async def _prepare_to_repeat(self, run: _Run, error: ResponseError) -> None:
        if isinstance(run.script, Script) and isinstance(error, NoScriptError):
            await self._connection.send_command("SCRIPT", "LOAD", run.script.source)
            await self._connection.read_response()
        elif isinstance(run.script, Script) and run.script.when_full and isinstance(error, OutOfMemoryError):
            run.script, run.values = run.script.when_full, []
        else:
            raise error

    def _retry_or_fail(self, calls: list[_Call], error: BusloadError) -> None:
        # A Redis that has never answered is more likely a wrong URL than a restart.
        patience = self._patience if self.has_connected else min(self._patience, _FIRST_CONTACT_SECONDS)
        waiting = [call for call in (*calls, *self._calls) if not call.reply.done()]
        self._calls.clear()
        for call in waiting:
            if isinstance(error, RedisUnavailable) and call.should_retry(patience):
                self._calls.append(call)
            else:
                call.reject(type(error)(error.message))
                if self._outage:
                    self._outage.note_failure(error.message)
