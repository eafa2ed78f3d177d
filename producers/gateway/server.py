"""One gateway process: its socket, and how it stops."""

import asyncio
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import cast

import uvicorn

from busload.errors import BusloadError, ConfigurationError
from busload.producers.gateway.app import GatewaySettings, create_app
from busload.producers.gateway.batches.routes import UPLOAD_PATH
from busload.producers.gateway.data_folder import DataFolder
from busload.producers.gateway.http.capacity import SPARE_CONNECTIONS, Capacity, GatewayLimits
from busload.producers.gateway.http.connection import HttpConnection
from busload.producers.gateway.http.waits import Waits
from busload.producers.gateway.preflight import checked_redis
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.tenants import Roster
from busload.wire.hosts import AllowedHosts

log = logging.getLogger(__name__)

GRACE_SECONDS = 20  # inside the 30 that Kubernetes allows
_BACKLOG = 4096
# Longer than clients and load balancers keep an idle connection, so that they never reuse one as we close it.
_IDLE_SECONDS = 75
_CHECK_SECONDS = 1
_OWN_FILES = 128  # for Redis, logs and batches


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, capacity: Capacity, waits: Waits) -> None:
        super().__init__(config)
        self._capacity, self._waits = capacity, waits

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._check_connections()

    def _check_connections(self) -> None:
        asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check_connections)
        for connection in list(self.server_state.connections):
            cast(HttpConnection, connection).check()
        self._capacity.drop_laggards()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Subscribers are sent elsewhere at once, and synchronous calls get some time to finish."""
        self._waits.dismiss(everyone=False)
        asyncio.get_running_loop().call_later(GRACE_SECONDS, lambda: self._waits.dismiss(everyone=True))
        await super().shutdown(sockets)


def serve(settings: GatewaySettings, host: str, port: int, *, no_auth: bool = False) -> None:
    """Serve until SIGTERM or SIGINT."""
    with _explaining(host, port):
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not (ipaddress.ip_address(address[0]).is_loopback or no_auth or settings.keys_required):
        _check_for_keys(settings.address, host)
        settings = replace(settings, has_keys=True)
    with _explaining(host, port):
        dual = address[0] == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=dual)
    os.umask(0o077)  # all that a gateway writes is its callers'
    folder = DataFolder.claim(settings.data_dir, settings.address)
    capacity = Capacity(_within_file_limit(settings.limits))
    waits = Waits()
    config = uvicorn.Config(
        create_app(settings, folder, AllowedHosts(host, settings.allowed_hosts), waits),
        http=cast(type[asyncio.Protocol], partial(HttpConnection, capacity, {UPLOAD_PATH})),
        ws="none",
        interface="asgi3",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=GRACE_SECONDS + 2,
    )
    server = _Server(config, capacity, waits)
    # Uvicorn raises the signal again once it has stopped; this makes that a clean exit.
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, server.handle_exit)
    bound, port = listener.getsockname()[:2]
    url = f"http://[{bound}]:{port}" if ":" in bound else f"http://{bound}:{port}"
    access = "with an API key" if settings.keys_required or folder.had_keys else "open unless API keys exist"
    stop = partial(server.handle_exit, signal.SIGTERM, None)
    with checked_redis(settings.address, stop, allow_eviction=settings.allow_eviction):
        log.info("serving %s, %s; its files are in %s", url, access, folder.path)
        # Waiting calls keep thousands of young objects alive, which the collector would scan again and again.
        gc.freeze()
        gc.set_threshold(20_000)
        server.run([listener])


def _check_for_keys(address: Address, host: str) -> None:
    """Other machines are let in only by a gateway that is sure to want a key of them."""
    try:
        with closing(Connection(address)) as connection:
            if Roster.read(connection).keys:
                return
        cause = "no API key exists"
    except BusloadError as error:
        cause = f"Redis cannot say whether API keys exist ({error.message})"
    raise ConfigurationError(
        f"--host {host} lets other machines in, and {cause}; "
        "set BUSLOAD_API_KEY, run `busload keys create`, or pass --tenants-file or --no-auth"
    )


@contextmanager
def _explaining(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ConfigurationError(
            f"cannot listen on {host}:{port} ({cause}); choose another --host or --port"
        ) from None


def _within_file_limit(limits: GatewayLimits) -> GatewayLimits:
    """Each waiting caller holds a socket, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = 2**16 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    room = max(1, files - _OWN_FILES - SPARE_CONNECTIONS)
    if files == resource.RLIM_INFINITY or room >= limits.connections:
        return limits
    log.warning("taking at most %d connections, since `ulimit -n` is %d", room, files)
    return replace(limits, connections=room)
