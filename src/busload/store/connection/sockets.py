"""redis-py's connections, made to connect to the current primary and to be aborted when it moves."""

import asyncio
import socket
from collections.abc import Sequence
from functools import partial
from typing import Any

import hiredis
import redis
import redis.asyncio

from busload.store.connection.address import Address
from busload.store.connection.primary import Endpoint, OpenSocket, watch_of

_CONNECT_SECONDS = 3.0  # unless the connection has a limit of its own
_READ_BYTES = 2**20  # a large result then takes a few iterations of the event loop, not dozens


class _FollowsPrimary:
    """Mixed into a TCP connection. A subscriber may wait for messages, and send nothing."""

    _tracked: OpenSocket | None = None

    def __init__(self, *, address: Address, is_subscriber: bool = False, **options: Any) -> None:
        self.address, self.is_subscriber = address, is_subscriber
        super().__init__(**options)

    def disconnect(self, *args: Any, **kwargs: Any) -> Any:
        self._tracked = None
        return super().disconnect(*args, **kwargs)  # type: ignore[misc]


class _Blocking(_FollowsPrimary):
    socket_timeout: float | None
    socket_connect_timeout: float | None

    def _connect(self) -> socket.socket:
        watch = watch_of(self.address)
        endpoint = watch.endpoint()
        self.host, self.port = endpoint.host, endpoint.port
        # A frozen server still accepts, and redis-py gives the TLS handshake only the timeout of a read.
        timeout = self.socket_timeout
        self.socket_timeout = self.socket_connect_timeout = timeout or _CONNECT_SECONDS
        try:
            opened: socket.socket = super()._connect()  # type: ignore[misc]
        finally:
            self.socket_timeout = timeout
        opened.settimeout(timeout)
        # Not a TLS socket's own `shutdown`, which takes its state away from under the thread that reads it.
        abort = partial(socket.socket.shutdown, opened, socket.SHUT_RDWR)
        self._tracked = watch.track(endpoint, abort, is_subscriber=self.is_subscriber)
        return opened


class _Async(_FollowsPrimary):
    _writer: Any
    _has_executor = True

    async def _connect(self) -> None:
        watch = watch_of(self.address)
        try:
            endpoint = watch.endpoint() if watch.has_endpoint() else await asyncio.to_thread(watch.endpoint)
            await self._connect_to(endpoint)
        except RuntimeError:  # no executor takes work once the main thread has ended, as in an atexit hook
            self._has_executor = False
            await self._connect_to(endpoint := watch.endpoint())
        abort = partial(asyncio.get_running_loop().call_soon_threadsafe, self._writer.transport.abort)
        self._tracked = watch.track(endpoint, abort, is_subscriber=self.is_subscriber)

    async def _connect_to(self, endpoint: Endpoint) -> None:
        self.host, self.port = endpoint.host, endpoint.port
        await super()._connect()  # type: ignore[misc]

    def _connection_arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = super()._connection_arguments()  # type: ignore[misc]
        arguments["limit"] = _READ_BYTES
        if not self._has_executor:  # on which asyncio would look the name up
            endpoint = arguments.pop("host"), arguments.pop("port")
            arguments["sock"] = socket.create_connection(endpoint, _CONNECT_SECONDS)
            arguments["server_hostname"] = self.host if self.address.tls else None
        return arguments

    async def send_packed_command(self, *args: Any, **kwargs: Any) -> None:
        if self._writer and self._writer.is_closing():  # uvloop would raise a RuntimeError
            await self.disconnect(nowait=True)
            raise redis.ConnectionError("the connection was closed")
        await super().send_packed_command(*args, **kwargs)  # type: ignore[misc]


class _BlockingTcp(_Blocking, redis.Connection): ...


class _BlockingTls(_Blocking, redis.SSLConnection): ...


class _AsyncTcp(_Async, redis.asyncio.Connection): ...


class _AsyncTls(_Async, redis.asyncio.SSLConnection): ...


def blocking_class(address: Address) -> type:
    """For a pool of TCP connections, which must pass `address` to each."""
    return _BlockingTls if address.tls else _BlockingTcp


def blocking_socket(address: Address, timeout: float) -> Any:
    """An unopened `redis.Connection`."""
    options = address.options | {"socket_timeout": timeout, "socket_connect_timeout": timeout}
    if address.path:
        return redis.UnixDomainSocketConnection(path=address.path, **options)  # type: ignore[abstract]
    return blocking_class(address)(address=address, socket_keepalive=True, **options)


def async_socket(address: Address, *, is_subscriber: bool = False) -> Any:
    """An unopened `redis.asyncio.Connection`, with no timeouts."""
    options = address.options | {"socket_timeout": None, "socket_connect_timeout": None}
    options["socket_read_size"] = _READ_BYTES
    if address.path:
        return redis.asyncio.UnixDomainSocketConnection(path=address.path, **options)
    kind = _AsyncTls if address.tls else _AsyncTcp
    return kind(address=address, is_subscriber=is_subscriber, socket_keepalive=True, **options)


async def pipeline(connection: Any, commands: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Send commands on an `async_socket`, and read their replies. One that is refused has its error."""
    # redis.asyncio packs in Python, which takes three to nine times as long.
    await connection.send_packed_command([hiredis.pack_command(command) for command in commands])
    replies = []
    for _ in commands:
        try:
            replies.append(await connection.read_response())
        except redis.ResponseError as error:
            replies.append(error)
    return replies
