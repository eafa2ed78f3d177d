"""One HTTP call as a route sees it: who makes it, what it sent, and what the reply's headers will say."""

import asyncio
import os
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import orjson
from fastapi import Request
from starlette.types import Message, Receive, Scope, Send

from busload.producers.gateway.http.capacity import GatewayLimits
from busload.producers.gateway.http.keyring import Keyring
from busload.producers.gateway.http.payloads import INLINE_BYTES, decode_object, parsing_turn, read_body
from busload.producers.gateway.http.waits import Wait, Waits
from busload.producers.session import Session
from busload.wire.results import Json, Snapshot

T = TypeVar("T")

# By status and by a route's template, never the path that was asked for, so that metrics' labels stay few.
REPLIES: Counter[tuple[str, int]] = Counter()

_VISIBLE = bytes(byte if ord("!") <= byte <= ord("~") else ord("_") for byte in range(256))


@dataclass(frozen=True)
class Gateway:
    """What all calls share."""

    keyring: Keyring
    waits: Waits
    limits: GatewayLimits
    request_timeout: float


class Caller(Request):
    def __init__(
        self, gateway: Gateway, headers: dict[bytes, bytes], scope: Scope, receive: Receive, send: Send
    ) -> None:
        super().__init__(scope, receive, send)
        self.gateway = gateway
        self.raw_headers = headers  # by their names in lower case; far quicker than `headers`
        self.request_id: str | None = None  # for X-Request-Id, even if the reply turns out to be an error
        self.has_reply_begun = False
        self._answer_headers: dict[bytes, bytes] = {}

    @property
    def session(self) -> Session:  # type: ignore[override]
        """A route's only way to the queue, so no route can reach another tenant's requests."""
        return self._session

    async def authenticate(self) -> None:
        self._session = await self.gateway.keyring.session_for(self.raw_headers.get(b"authorization", b""))

    async def parse(self, read: Callable[[Json], T]) -> T:
        """What `read` makes of the body, which must be a JSON object."""
        raw = await read_body(self)
        if len(raw) < INLINE_BYTES:
            return read(decode_object(raw))
        async with parsing_turn(raw):
            return await asyncio.to_thread(lambda: read(decode_object(raw)))

    def wait(self, seconds: float | None, *, resumable: bool = False) -> Wait:
        """A `resumable` wait loses nothing by ending: its caller just asks again."""
        return Wait(self.gateway.waits, self._receive, seconds, resumable)

    def answered_by(self, fingerprint: str | None, timing: Json | None = None) -> None:
        """Have the reply say which version answered, how long the request waited, and how long it ran."""
        if fingerprint:
            self._answer_headers[b"x-busload-fingerprint"] = fingerprint.encode().translate(_VISIBLE)
        if timing:
            durations = b"queue;dur=%.2f, compute;dur=%.2f" % (timing["queue_ms"], timing["compute_ms"])
            self._answer_headers[b"server-timing"] = durations

    def streamed_by(self, first: Snapshot) -> None:
        """`answered_by` for a stream, whose times are those up to its first event."""
        self.answered_by(
            first.fingerprint, orjson.loads(first.events[0]).get("timing") if first.events else None
        )

    def send(self, message: Message) -> Awaitable[None]:
        """ASGI's `send`, which adds our headers and counts the reply."""
        if not self.has_reply_begun:
            self.has_reply_begun = True
            request_id = (self.request_id or os.urandom(16).hex()).encode().translate(_VISIBLE)
            ours = [(b"x-request-id", request_id), *self._answer_headers.items()]
            message["headers"] = message["headers"] + ours
            REPLIES[getattr(self.scope.get("route"), "path", "unmatched"), message["status"]] += 1
        return self._send(message)
