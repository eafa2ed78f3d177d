"""The connection to a backend: one asynchronous HTTP client, on a thread of its own."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from itertools import takewhile
from typing import Any, TypeVar

import httpx
import orjson

from busload.batching.retry import RetryBudget
from busload.errors import ConfigurationError, ItemError, ModelLoadError, TransientError
from busload.workers.engines.protocol import EngineOptions
from busload.workers.engines.remote import faults, replies
from busload.workers.engines.remote.silence import SilenceLimit

T = TypeVar("T")

CONNECT_SECONDS = 10.0
PROBE_ATTEMPTS = 7
PROBE_TEXT = "Hello"
BYTES_PER_TOKEN = 4


def estimate_tokens(text: str) -> int:
    """The tokenizer is on the other side."""
    return len(text.encode()) // BYTES_PER_TOKEN + 1


class Backend:
    """Makes calls. A route hangs from the API's version, as `embeddings`, or above it, as `/tokenize`."""

    def __init__(self, options: EngineOptions, concurrency: int) -> None:
        self.model = options.model
        self._base = _base_url(options.backend_url or "")
        self.address = f"{self._base.scheme}://{self._base.netloc.decode()}"
        # httpx logs every call with its URL, whose query may hold a key.
        logging.getLogger("httpx").setLevel(logging.WARNING)
        self._client = httpx.AsyncClient(
            headers=_headers(options.backend_api_key),
            limits=httpx.Limits(max_connections=concurrency, max_keepalive_connections=concurrency),
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
        )
        self.silence = SilenceLimit()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="backend", daemon=True)
        self._thread.start()

    def start(self, call: Coroutine[Any, Any, T]) -> Future[T]:
        """Run a call on the client's thread. Cancelling the future closes the call's connection."""
        return asyncio.run_coroutine_threadsafe(call, self._loop)

    async def post(self, route: str, fields: dict[str, Any], expected: type[replies.M]) -> replies.M:
        """A successful reply. Anything else raises `Refused` or `TransientError`."""
        async with self._call(route, fields) as (headers, pieces):
            return replies.parse(expected, b"".join([piece async for piece in pieces]), headers)

    @asynccontextmanager
    async def stream(self, fields: dict[str, Any]) -> AsyncIterator[AsyncIterator[replies.ReplyChunk]]:
        """The same for a chat or a completion, whose reply is server-sent events."""
        route = "chat/completions" if "messages" in fields else "completions"
        async with self._call(route, fields) as (headers, pieces):
            if not headers.get("content-type", "").startswith("text/event-stream"):
                raise faults.unreadable()
            yield replies.chunks(pieces)

    async def seems_up(self) -> bool:
        """A check that costs no model time. A server without the route is up all the same."""
        try:
            reply = await self._client.get(self._url("models"), timeout=CONNECT_SECONDS)
        except httpx.RequestError:
            return False
        return reply.status_code not in (502, 503, 504)

    def first_accepted(self, forms: Iterable[T], probe: Callable[[T], Coroutine[Any, Any, object]]) -> T:
        """The first form of a call that the backend takes. If there is none, close and refuse to load."""
        failures = []
        for form in forms:
            outcome = self.attempt(probe, form)
            if not isinstance(outcome, faults.Failure):
                return form
            failures.append(outcome)
            if isinstance(outcome, TransientError):
                break
        self.close()
        raise ModelLoadError(f"cannot use {self.model} at {self.address}: {failures[0].message}")

    def attempt(self, probe: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T | faults.Failure:
        """Try for an ability that the backend need not have."""
        budget = RetryBudget(attempts=PROBE_ATTEMPTS)
        failures = 0
        while True:
            try:
                return self.start(probe(*args)).result()
            except ItemError as error:
                return error
            except TransientError as error:
                failures += 1
                if (delay := budget.delay(failures, time.monotonic(), error.retry_after)) is None:
                    return TransientError(f"{error.message}; check --backend-url, and that it is up")
                time.sleep(delay)

    def close(self) -> None:
        self.start(self._cancel_calls()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @asynccontextmanager
    async def _call(
        self, route: str, fields: dict[str, Any]
    ) -> AsyncIterator[tuple[httpx.Headers, AsyncIterator[bytes]]]:
        content = orjson.dumps({"model": self.model, **fields})
        try:
            async with (
                self.silence.guard() as note_bytes,
                self._client.stream("POST", self._url(route), content=content) as reply,
            ):
                if not reply.is_success:
                    await reply.aread()
                    retry_after = reply.headers.get("retry-after", "")
                    raise faults.explain(reply.status_code, reply.text, fields, retry_after)
                yield reply.headers, _pieces(reply, note_bytes)
        except TimeoutError:
            raise faults.Unreachable("the backend went silent") from None
        except httpx.RequestError as error:
            unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            message = f"the connection to the backend failed ({type(error).__name__})"
            raise (faults.Unreachable if unsent else TransientError)(message) from None

    def _url(self, route: str) -> httpx.URL:
        if not route.startswith("/"):
            return self._base.copy_with(path=f"{self._base.path}/{route}")
        root = takewhile(lambda part: not _is_version(part), self._base.path.split("/"))
        return self._base.copy_with(path="/".join(root) + route)

    async def _cancel_calls(self) -> None:
        calls = asyncio.all_tasks() - {asyncio.current_task()}
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        await self._client.aclose()
        await self._loop.shutdown_asyncgens()


async def _pieces(reply: httpx.Response, note_bytes: Callable[[], None]) -> AsyncIterator[bytes]:
    async for piece in reply.aiter_bytes():
        note_bytes()
        yield piece


def _base_url(given: str) -> httpx.URL:
    """The URL that routes hang from. No message repeats it, since it may hold a secret."""
    try:
        url = httpx.URL(given)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 2**16:
        raise ConfigurationError("--backend-url must look like http://HOST:PORT or https://HOST/v1")
    if url.userinfo:
        raise ConfigurationError("--backend-url holds a login; give a key in BUSLOAD_BACKEND_API_KEY instead")
    path = url.path.rstrip("/")
    versioned = any(map(_is_version, path.split("/")))
    return url.copy_with(path=path if versioned else f"{path}/v1")


def _is_version(part: str) -> bool:
    return part[:1] == "v" and part[1:2].isdigit()


def _headers(key: str | None) -> dict[str, str]:
    headers = {"content-type": "application/json"}
    # A key that was read from a file often ends in a newline.
    if key := (key or "").strip():
        if not (key.isascii() and key.isprintable()):
            raise ConfigurationError(
                "BUSLOAD_BACKEND_API_KEY has a character that an HTTP header cannot hold"
            )
        headers["authorization"] = f"Bearer {key}"
    return headers
