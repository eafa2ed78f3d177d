"""Follows the primary as it moves, and aborts the connections that it leaves behind.

Everything in busload recovers from a broken connection. What nothing would notice is an old primary that
stays connected: frozen, or deposed without knowing it, or just silent to a subscriber. So one thread in each
process turns a move into a broken connection.
"""

import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakSet

from busload.store.connection.address import Address
from busload.store.connection.diagnosis import NoPrimary
from busload.store.connection.sentinels import Sentinels

_SENTINEL_POLL_SECONDS = 0.5
_DNS_POLL_SECONDS = 2.0
# Trouble counts as over after this long. Reconnecting before then might only lead back to the same node.
_SETTLE_SECONDS = 1.0
_LINGER_SECONDS = 5.0


@dataclass(frozen=True)
class Endpoint:
    """Where to connect. A move to the same name makes a new one too, so compare them with `is`."""

    host: str
    port: int


@dataclass(eq=False)
class OpenSocket:
    """The watch refers to it weakly, so it goes when its connection drops it."""

    endpoint: Endpoint
    abort: Callable[[], object]  # from any thread
    is_subscriber: bool  # it waits for messages, so it learns nothing from errors
    opened_at: float


class PrimaryWatch:
    """Where an address's primary is. While connections are open, it polls the Sentinels or DNS."""

    def __init__(self, address: Address) -> None:
        self.silent_sentinels = 0
        self.has_replica = True  # a healthy one, until the Sentinels say otherwise
        self._sentinels = Sentinels(address) if address.sentinels else None
        self._has_hostname = not (address.sentinels or _is_numeric(address.host))
        self._can_move = bool(address.sentinels) or self._has_hostname
        self._endpoint = Endpoint(address.host, address.port)
        self._failure: NoPrimary | None = None
        self._resolved: set[object] = set()
        self._sockets: WeakSet[OpenSocket] = WeakSet()
        self._lock = threading.Lock()
        self._running = False
        self._answered = threading.Event()
        self._needed_at = 0.0
        self._suspected_at: float | None = None

    @property
    def location(self) -> str:
        return Address(self._endpoint.host, self._endpoint.port).location

    def has_endpoint(self) -> bool:
        """Whether `endpoint` would return at once."""
        self._poll_if_it_can_move()
        return not self._sentinels or self._answered.is_set()

    def endpoint(self) -> Endpoint:
        """Raises `NoPrimary`."""
        if not self.has_endpoint():
            self._answered.wait()
        if failure := self._failure:
            raise NoPrimary(str(failure), misconfigured=failure.misconfigured)
        return self._endpoint

    def track(self, endpoint: Endpoint, abort: Callable[[], object], *, is_subscriber: bool) -> OpenSocket:
        opened = OpenSocket(endpoint, abort, is_subscriber, time.monotonic())
        with self._lock:
            self._sockets.add(opened)
        self._poll_if_it_can_move()
        return opened

    def suspect_failover(self) -> None:
        """The node is silent, read-only or gone. Behind a proxy, that is the only sign of a failover."""
        if not self._sentinels:
            self._suspected_at = time.monotonic()
            self._keep_running()

    def _poll_if_it_can_move(self) -> None:
        if self._can_move:
            self._keep_running()

    def _keep_running(self) -> None:
        with self._lock:
            self._needed_at = time.monotonic()
            if self._running:
                return
            try:
                threading.Thread(target=self._run, name="busload-primary", daemon=True).start()
                self._running = True
            except RuntimeError:  # Python 3.12 starts no thread in an atexit hook
                if self._sentinels:
                    self._ask(self._sentinels)

    def _run(self) -> None:
        while self._is_needed():
            if self._sentinels:
                self._ask(self._sentinels)
            elif self._has_hostname:
                self._resolve()
            self._abort_stale_sockets()
            time.sleep(_DNS_POLL_SECONDS if self._has_hostname else _SENTINEL_POLL_SECONDS)

    def _is_needed(self) -> bool:
        with self._lock:
            has_work = self._suspected_at or (self._sockets and self._can_move)
            if has_work or time.monotonic() - self._needed_at < _LINGER_SECONDS:
                return True
            self._running = False
            self._answered.clear()
            if self._sentinels:
                self._sentinels.close()
            return False

    def _ask(self, sentinels: Sentinels) -> None:
        try:
            primary = sentinels.find_primary()
            if (endpoint := Endpoint(primary.host, primary.port)) != self._endpoint:
                self._endpoint = endpoint
            self.has_replica, self._failure = primary.has_replica, None
        except NoPrimary as failure:
            self._failure = failure
        except Exception as error:  # a reply that no Sentinel would give must not end this thread
            sentinels.close()
            self._failure = NoPrimary(f"a reply cannot be read ({type(error).__name__})", misconfigured=True)
        self.silent_sentinels = len(sentinels.problems)
        self._answered.set()

    def _resolve(self) -> None:
        host, port = self._endpoint.host, self._endpoint.port
        with suppress(OSError):
            resolved: set[object] = {
                at[:2] for *_, at in socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
            }
            # A balancer's name gives a changing few of its addresses, and that is no move.
            if self._resolved and self._resolved.isdisjoint(resolved):
                self._endpoint = Endpoint(host, port)
            self._resolved = resolved

    def _abort_stale_sockets(self) -> None:
        with self._lock:
            stale = {each for each in self._sockets if each.endpoint is not self._endpoint}
            if (suspected_at := self._suspected_at) and time.monotonic() - suspected_at > _SETTLE_SECONDS:
                subscribers = (each for each in self._sockets if each.is_subscriber)
                stale |= {each for each in subscribers if each.opened_at < suspected_at}
                self._suspected_at = None
            self._sockets -= stale
        for each in stale:
            with suppress(OSError, RuntimeError):  # its socket or its event loop is closed already
                each.abort()


_watches: dict[tuple[object, ...], PrimaryWatch] = {}
os.register_at_fork(after_in_child=_watches.clear)  # their threads stay with the parent


def watch_of(address: Address) -> PrimaryWatch:
    """The one that all of this process's connections to the address share."""
    logins = [sentinel.password for sentinel in address.sentinels]
    key = (address.location, address.master, repr(address.sentinels), address.min_replicas is None, *logins)
    return _watches.get(key) or _watches.setdefault(key, PrimaryWatch(address))


def _is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
