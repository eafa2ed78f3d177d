"""redis-py's connections, made to dial the current primary and to be cut when it moves."""

import asyncio
import socket
from functools import partial
from typing import Any

import redis
import redis.asyncio

from busload.store.connection.address import Address
from busload.store.connection.primary import Link, Place, watch_of

_CONNECT_SECONDS = 3.0  # unless the connection has a limit of its own
_READ_BYTES = 2**20  # a large result then takes a few turns of the event loop, not dozens


class _Following:
    """Mixed into a TCP connection. `listens` says that it may wait for messages, and send nothing."""

    _link: Link | None = None

    def __init__(self, *, address: Address, listens: bool = False, **options: Any) -> None:
        self.address, self.listens = address, listens
        super().__init__(**options)

    def disconnect(self, *args: Any, **kwargs: Any) -> Any:
        self._link = None
        return super().disconnect(*args, **kwargs)  # type: ignore[misc]


class _Blocking(_Following):
    socket_timeout: float | None
    socket_connect_timeout: float | None

    def _connect(self) -> socket.socket:
        watch = watch_of(self.address)
        place = watch.place()
        self.host, self.port = place.host, place.port
        # A frozen server still accepts, and redis-py gives the TLS handshake only the timeout of a read.
        timeout = self.socket_timeout
        self.socket_timeout = self.socket_connect_timeout = timeout or _CONNECT_SECONDS
        try:
            opened: socket.socket = super()._connect()  # type: ignore[misc]
        finally:
            self.socket_timeout = timeout
        opened.settimeout(timeout)
        # Not a TLS socket's own `shutdown`, which takes its state away from under the thread that reads it.
        cut = partial(socket.socket.shutdown, opened, socket.SHUT_RDWR)
        self._link = watch.track(place, cut, listens=self.listens)
        return opened


class _Async(_Following):
    _writer: Any
    _has_executor = True

    async def _connect(self) -> None:
        watch = watch_of(self.address)
        try:
            place = watch.place() if watch.knows() else await asyncio.to_thread(watch.place)
            await self._dial(place)
        except RuntimeError:  # no executor takes work once the main thread has ended, as in an atexit hook
            self._has_executor = False
            await self._dial(place := watch.place())
        loop, abort = asyncio.get_running_loop(), self._writer.transport.abort
        self._link = watch.track(place, partial(loop.call_soon_threadsafe, abort), listens=self.listens)

    async def _dial(self, place: Place) -> None:
        self.host, self.port = place.host, place.port
        await super()._connect()  # type: ignore[misc]

    def _connection_arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = super()._connection_arguments()  # type: ignore[misc]
        arguments["limit"] = _READ_BYTES
        if not self._has_executor:  # on which asyncio would look the name up
            place = arguments.pop("host"), arguments.pop("port")
            arguments["sock"] = socket.create_connection(place, _CONNECT_SECONDS)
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


def async_socket(address: Address, *, listens: bool = False) -> Any:
    """An unopened `redis.asyncio.Connection`, with no timeouts."""
    options = address.options | {"socket_timeout": None, "socket_connect_timeout": None}
    options["socket_read_size"] = _READ_BYTES
    if address.path:
        return redis.asyncio.UnixDomainSocketConnection(path=address.path, **options)
    kind = _AsyncTls if address.tls else _AsyncTcp
    return kind(address=address, listens=listens, socket_keepalive=True, **options)
