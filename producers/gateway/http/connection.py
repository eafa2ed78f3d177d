"""One caller's connection: uvicorn's protocol, with the limits that it lacks.

Uvicorn bounds headers only with its slower, pure-Python parser, has no deadline for sending or reading, and
counts silent sockets against `limit_concurrency`, so that they lock callers out.
"""

import asyncio
import math
import sys
from collections.abc import Container
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from busload.errors import BusloadError, InvalidRequest
from busload.producers.gateway.http.caller import REPLIES
from busload.producers.gateway.http.capacity import Capacity, current_connection
from busload.producers.gateway.http.errors import error_reply
from busload.producers.gateway.http.keyring import Keyring
from busload.producers.gateway.http.outlet import Outlet

MAX_HEAD_BYTES = 64 * 2**10
MAX_HEADERS = 200
MAX_PIPELINED = 16
# The least that counts as progress, in bytes a second. A trickle buys only its share of time.
MIN_RATE = 8 * 2**10

# What an upload that goes straight to disk holds at a time.
_STREAMED_BYTES = 2 * 2**20
# Closing with input unread resets the connection, and the caller may then never see its refusal.
_LINGER_SECONDS = 5


class HttpConnection(HttpToolsProtocol):
    """`check` must be called every second or so. No call pays for a timer of its own."""

    def __init__(self, capacity: Capacity, streamed: Container[str], **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self.tenant: str | None = None
        self.is_lost = False
        self.url = b""
        self.capacity, self._streamed = capacity, streamed
        self._keyring: Keyring | None = self.app_state.get("keyring")  # from the app's lifespan
        self._patience = capacity.limits.stall_seconds
        self._call: RequestResponseCycle | None = None  # being answered; `cycle` is the last to have arrived
        self._in_head = self._in_body = False
        self._head_bytes = 0  # since the last of a body, so trailers and stray blank lines count too
        self._most_held = sys.maxsize
        self._running = 0  # calls that the app has not returned from
        self._is_refused = False  # what more it sends is dropped
        self._send_by = self._read_by = math.inf
        self._was_unread = 0

    def sending_lag(self) -> float:
        return self.loop.time() + self._patience - self._send_by

    def reading_lag(self) -> float:
        """Brought up to date, since nothing reports a partial write."""
        now, unread = self.loop.time(), self.transport.get_write_buffer_size()
        if unread:
            taken = max(0, self._was_unread - unread)
            self._read_by = min(now + self._patience, self._read_by + taken / MIN_RATE)
        else:
            self._read_by = math.inf
        self._was_unread = unread
        return now + self._patience - self._read_by

    def check(self) -> None:
        """End the connection if its caller has run out of time, or its call's tenant has been removed."""
        is_removed = self._call and self._keyring and self._keyring.was_removed(self.tenant)
        if is_removed or self.reading_lag() > self._patience:
            self.abort()
        elif self.flow.read_paused and self._send_by < math.inf:
            self._send_by = self.loop.time() + self._patience  # it is we who are slow
        elif self.sending_lag() > self._patience:
            if self._is_refused or not (self._in_head or self._call):
                self.close()
            else:
                message = f"the request stalled for {self._patience:g} s (--stall-timeout); send it again"
                self.refuse(BusloadError(message, code="request_stalled"))

    def refuse(self, error: BusloadError) -> None:
        """Refuse the request that is arriving, and take no more."""
        if self._is_refused or self.transport.is_closing():
            return
        self._is_refused = True
        if self._call and not self._call.more_body:
            # The calls before it are answered first. HTTP has the caller send the rest again.
            last = self.pipeline[0][0] if self.pipeline else self._call
            if last.more_body:
                self.pipeline.popleft()
                last = self.pipeline[0][0] if self.pipeline else self._call
            last.keep_alive, self._send_by = False, math.inf
            return
        answered = self._in_body and self.cycle.response_started
        path = self.url.partition(b"?")[0].decode("latin-1")
        self._hang_up()
        self._forget_call()
        self.capacity.ended(self)
        if not answered:
            reply = error_reply(error, path)
            REPLIES["unmatched", reply.status_code] += 1
            head = _lines([*reply.raw_headers, (b"connection", b"close")])
            self.transport.write(STATUS_LINE[reply.status_code] + head + reply.body)
        self.transport.write_eof()
        self.flow.resume_reading()
        self._send_by = self.loop.time() + min(_LINGER_SECONDS, self._patience)

    def close(self) -> None:
        """Close once the last reply has been read."""
        self.transport.close()

    def abort(self) -> None:
        self._hang_up()
        self.transport.abort()
        self._hold_reply(0)

    # What the transport calls.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._send_by = self.loop.time() + self._patience
        self.capacity.opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._hang_up()
        self.is_lost = True
        if not self._running:
            self.capacity.closed(self)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        try:
            self.capacity.hold(self, min(self._held + len(data), self._most_held))
            while data:
                data = self._parse(data)
        except BusloadError as error:
            self.url = self.url or _target(data)  # it may be refused before any of it is parsed
            self.refuse(error.with_traceback(None))

    def pause_writing(self) -> None:
        super().pause_writing()
        self._read_by, self._was_unread = (
            self.loop.time() + self._patience,
            self.transport.get_write_buffer_size(),
        )
        self.capacity.blocked(self, self._was_unread)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._read_by = math.inf
        if not self._call:
            self._hold_reply(0)

    # What the parser calls.

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head, self._most_held = True, sys.maxsize
        self._send_by = self.loop.time() + self._patience

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if len(self.headers) > MAX_HEADERS:
            raise _head_too_large()
        if self.parser.should_upgrade():
            return
        if len(self.pipeline) >= MAX_PIPELINED:
            raise InvalidRequest("too many requests are pipelined")
        if self._keyring:
            self.tenant = self._keyring.sharer(dict(self.headers).get(b"authorization", b""))
        self.capacity.began(self, is_probe=self.url in (b"/health", b"/ready", b"/metrics"))
        super().on_headers_complete()
        self._in_head, self._in_body = False, True
        if self.scope["path"] in self._streamed:
            self._most_held = _STREAMED_BYTES

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._head_bytes = 0
        if self._call:  # the rest of a body that was refused buys no time
            self._send_by = min(self.loop.time() + self._patience, self._send_by + len(body) / MIN_RATE)

    def on_message_complete(self) -> None:
        if self._in_body:  # and not an offer to upgrade
            super().on_message_complete()
            self._in_body, self._head_bytes, self._send_by = False, 0, math.inf
            if not self._call:
                self._rest()

    # What a call does.

    def on_response_complete(self) -> None:
        """In place of uvicorn's, which sets a timer for each idle spell."""
        self._call = None
        self._hold_reply(self.transport.get_write_buffer_size() if self.flow.write_paused else 0)
        if self.transport.is_closing():
            return
        self.flow.resume_reading()
        if self.pipeline:
            waiting = sum(len(cycle.body) + MAX_HEAD_BYTES for cycle, _ in self.pipeline)
            self.capacity.hold(self, min(self._held, waiting))
            self._start_asgi_task(*self.pipeline.pop())
            return
        self.capacity.ended(self)
        if self._in_body:  # it was answered early, and the rest of it is dropped as it comes
            self.cycle.body.clear()
            self._most_held = MAX_HEAD_BYTES
        if self._in_head or self._in_body:
            self.capacity.hold(self, min(self._held, MAX_HEAD_BYTES))
        else:
            self._rest()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._call = cycle
        self._running += 1
        current_connection.set(self)  # for the task, which copies the context
        task = self.loop.create_task(cycle.run_asgi(Outlet(app, cycle)))  # type: ignore[arg-type]
        task.add_done_callback(self._returned)
        self.tasks.add(task)

    def _returned(self, task: asyncio.Task[None]) -> None:
        """A body counts for as long as the app has it, even if its caller has hung up."""
        self.tasks.discard(task)
        self._running -= 1
        if self.is_lost and not self._running:
            self.capacity.closed(self)

    def _parse(self, data: bytes) -> bytes:
        """Parse no more than the headers have room for, and return the rest."""
        piece = data[: MAX_HEAD_BYTES - self._head_bytes]
        self._head_bytes += len(piece)
        try:
            self.parser.feed_data(piece)
        except httptools.HttpParserUpgrade as offer:
            return self._without_upgrade() + data[offer.args[0] :]
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, BusloadError):  # from a method above
                raise error.__context__ from None
            raise InvalidRequest("the request is not valid HTTP/1.1") from None
        if self._head_bytes >= MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS:
            raise _head_too_large()
        return data[len(piece) :]

    def _without_upgrade(self) -> bytes:
        """The head again, for a new parser. After an offer, as of h2c, the old one skips the body."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        headers = [(name, value) for name, value in self.headers if name != b"upgrade"]
        if len(headers) == len(self.headers):
            raise InvalidRequest("this is not a proxy")
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        return b"%b %b HTTP/%b\r\n%b" % (method, self.url, version, _lines(headers))

    @property
    def _held(self) -> int:
        return self.capacity.requests.held_by(self)

    def _hold_reply(self, size: int) -> None:
        if self in self.capacity.replies.holders:
            self.capacity.replies.hold(self, self.tenant, size)

    def _hang_up(self) -> None:
        """Tell the call being answered, if any, that its caller has gone."""
        if call := self._call:
            call.disconnected, call.waiting_for_100_continue = True, False
            call.message_event.set()

    def _rest(self) -> None:
        self._forget_call()
        self._send_by = self.loop.time() + self.timeout_keep_alive

    def _forget_call(self) -> None:
        self._call = self.cycle = self.scope = self.headers = None  # type: ignore[assignment]
        self.url, self._most_held = b"", sys.maxsize
        self.capacity.hold(self, 0)


def _target(head: bytes) -> bytes:
    return head[:256].partition(b" ")[2].partition(b" ")[0]


def _lines(headers: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join(b"%b: %b\r\n" % header for header in headers) + b"\r\n"


def _head_too_large() -> BusloadError:
    message = f"the URL and headers are over the limit of {MAX_HEAD_BYTES:,} bytes or {MAX_HEADERS} lines"
    return BusloadError(message, code="headers_too_large")
