"""JSON in and out."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any, TypeVar, TypeVarTuple

import orjson
from fastapi import Request, Response

from busload.errors import BusloadError, InvalidRequest, RequestTooLarge
from busload.producers.gateway.http.capacity import current_connection
from busload.wire.json_reader import read_json
from busload.wire.shares import Pool
from busload.wire.tenants import DEFAULT_TENANT

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# Past this many bytes, reading a body or shaping a reply would hold up the other callers.
INLINE_BYTES = 256 * 2**10
_COPIES_OF_A_DOWNLOAD = 4  # on its way into a reply
_parsing = Pool[object](2)  # so a tenant has one turn at a time


class HungUp(BusloadError):
    """The caller has gone. Only the metrics see this."""

    code = "hung_up"


async def sized(size: int, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """Do work that grows with `size`: here if it is small, and otherwise on a thread."""
    return work(*arguments) if size < INLINE_BYTES else await asyncio.to_thread(work, *arguments)


async def wait_for_room(size: int) -> None:
    """Before a call downloads this much. Its largest download counts until it has been answered."""
    connection = current_connection.get()
    replies = connection.capacity.replies
    wanted = min(_COPIES_OF_A_DOWNLOAD * size, replies.limit // 2)  # so that no one call fills the pool
    if wanted > replies.held_by(connection):
        await replies.acquire(connection, connection.tenant, wanted)
    if connection.is_lost:
        raise HungUp("the caller hung up")


@asynccontextmanager
async def turn(pool: Pool[object]) -> AsyncIterator[None]:
    """This call's turn at slow work. Raises `HungUp` if its caller has not waited for it."""
    connection = current_connection.get()
    tenant = connection.tenant or DEFAULT_TENANT
    await pool.acquire(connection, tenant, 1)
    try:
        if connection.is_lost:
            raise HungUp("the caller hung up")
        yield
    finally:
        pool.leave(connection, tenant)


def parsing_turn(raw: bytes) -> AbstractAsyncContextManager[None]:
    """Large bodies take turns. Each takes many times its size while it is parsed, and holds the GIL."""
    return nullcontext() if len(raw) < INLINE_BYTES else turn(_parsing)


async def read_body(request: Request) -> bytes:
    """The guard has already bounded its size."""
    body = bytearray()
    while True:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise HungUp("the caller hung up")
        body += message.get("body", b"")
        if not message.get("more_body"):
            return bytes(body)


def decode_object(raw: bytes) -> dict[str, Any]:
    try:
        fields = read_json(raw)
    except RequestTooLarge:
        raise
    except RecursionError:
        raise InvalidRequest("the body is nested too deeply") from None
    except ValueError as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("the body must be a JSON object")
    return fields


def encode(content: Any) -> bytes:
    return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)


class JsonReply(Response):
    def __init__(self, body: bytes, status: int = 200) -> None:
        """Starlette's own takes longer over the headers than orjson does over a small body."""
        self.body, self.status_code, self.background = body, status, None
        self.raw_headers = [(b"content-length", b"%d" % len(body)), (b"content-type", b"application/json")]


def json_reply(content: Any, status: int = 200) -> Response:
    return JsonReply(encode(content), status)
