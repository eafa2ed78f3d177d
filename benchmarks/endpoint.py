"""A bare HTTP/1.1 client. It shares its cores with the servers, and a full client would slow them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast
from urllib.parse import urlsplit

import httptools
import orjson

from benchmarks.checks import Vector, decode_vector
from benchmarks.load import Round, Send, closed_loop
from benchmarks.plan import progress
from busload.errors import BusloadError


class Refused(BusloadError):
    code = "refused"


class Part(NamedTuple):
    """A piece of a reply's body, and when it came."""

    data: bytes
    time: float


@dataclass
class Reply:
    status: int = 0
    headers: dict[bytes, bytes] = field(default_factory=dict)
    parts: list[Part] = field(default_factory=list)

    @property
    def body(self) -> bytes:
        return b"".join(part.data for part in self.parts)


@dataclass(frozen=True)
class Endpoint:
    url: str
    body: Callable[[Any], dict[str, Any]]  # the JSON to post for one request
    key: str | None = None

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Send[Any, bytes]]:
        async def send(request: Any) -> bytes:
            return (await send_in_full(request)).body

        async with self.connect_in_full() as send_in_full:
            yield send

    @asynccontextmanager
    async def connect_in_full(self) -> AsyncIterator[Send[Any, Reply]]:
        """Keeps connections alive, and opens another whenever all are busy."""
        url = urlsplit(self.url)
        secure = url.scheme == "https"
        address = str(url.hostname), url.port or (443 if secure else 80)
        head = (
            f"POST {url.path} HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Type: application/json\r\n".encode()
        )
        if self.key:
            head += f"Authorization: Bearer {self.key}\r\n".encode()
        opened: list[_Connection] = []
        idle: list[_Connection] = []

        async def connection() -> _Connection:
            while idle:
                if not (found := idle.pop()).transport.is_closing():
                    return found
            _, made = await asyncio.get_running_loop().create_connection(_Connection, *address, ssl=secure)
            opened.append(made)
            return made

        async def send(request: Any) -> Reply:
            body, line = orjson.dumps(self.body(request)), await connection()
            reply = await line.ask(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
            idle.append(line)
            if reply.status != 200:
                text = reply.body[:300].decode(errors="replace")
                raise Refused(f"{self.url} answered {reply.status}: {text}")
            return reply

        try:
            yield send
        except OSError as error:
            raise BusloadError(f"cannot reach {self.url}: {error}") from None
        finally:
            for line in opened:
                line.transport.abort()


def accepts(endpoint: Endpoint, request: Any) -> bool:
    """Whether a server that the user named takes this kind of request; if not, it sits the benchmark out."""
    try:
        closed_loop(endpoint.connect, iter([request]), clients=1)
    except Refused as refusal:
        progress(f"left out: {refusal.message}")
        return False
    return True


def embeddings(base_url: str, model: str, key: str | None = None) -> Endpoint:
    def body(text: str) -> dict[str, Any]:
        return {"model": model, "input": text, "encoding_format": "base64"}

    return Endpoint(f"{base_url}/embeddings", body, key)


def vector_in(reply: bytes) -> Vector:
    (entry,) = orjson.loads(reply)["data"]
    return decode_vector(entry)


def vectors_in(measured: Round[str, bytes]) -> list[tuple[str, Vector]]:
    return [(text, vector_in(reply)) for text, reply in measured.answers]


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._so_far = Reply()
        self._reply: asyncio.Future[Reply] | None = None

    def ask(self, message: bytes) -> asyncio.Future[Reply]:
        self._so_far, self._reply = Reply(), asyncio.get_running_loop().create_future()
        self.transport.write(message)
        return self._reply

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._so_far.headers[name.lower()] = value

    def on_body(self, part: bytes) -> None:
        self._so_far.parts.append(Part(part, time.perf_counter()))

    def on_message_complete(self) -> None:
        if not self._parser.should_keep_alive():
            self.transport.close()
        if self._reply and not self._reply.done():
            self._so_far.status = self._parser.get_status_code()
            self._reply.set_result(self._so_far)

    def connection_lost(self, error: Exception | None) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_exception(error or ConnectionResetError("it hung up without an answer"))
