"""Follows the primary as it moves, and cuts the connections that it leaves behind.

Everything in busload recovers from a cut connection. What nothing would notice is an old primary that stays
connected: frozen, or deposed without knowing it, or just silent to a subscriber. So one thread in each
process turns a move into a cut.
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
# Trouble counts as over after this long. A cut before then might only lead back to the same node.
_CALM_SECONDS = 1.0
_LINGER_SECONDS = 5.0


@dataclass(frozen=True)
class Place:
    """Where to connect. A move to the same name makes a new one too, so compare them with `is`."""

    host: str
    port: int


@dataclass(eq=False)
class Link:
    """An open connection, as the watch knows it. Its connection holds the only strong reference."""

    place: Place
    cut: Callable[[], object]  # from any thread
    listens: bool  # it waits for messages, so it learns nothing from errors
    opened: float


class PrimaryWatch:
    """Where an address's primary is. While connections are open, it polls the Sentinels or DNS."""

    def __init__(self, address: Address) -> None:
        self.silent_sentinels = 0
        self.has_replica = True  # a healthy one, until the Sentinels say otherwise
        self._sentinels = Sentinels(address) if address.sentinels else None
        self._is_named = not (address.sentinels or _is_numeric(address.host))
        self._place = Place(address.host, address.port)
        self._failure: NoPrimary | None = None
        self._resolved: set[object] = set()
        self._links: WeakSet[Link] = WeakSet()
        self._lock = threading.Lock()
        self._running = False
        self._known = threading.Event()
        self._needed_at = 0.0
        self._doubted_at: float | None = None

    @property
    def location(self) -> str:
        return Address(self._place.host, self._place.port).location

    def knows(self) -> bool:
        """Whether `place` would return at once."""
        if self._sentinels or self._is_named:
            self._keep_running()
        return not self._sentinels or self._known.is_set()

    def place(self) -> Place:
        """Raises `NoPrimary`."""
        if not self.knows():
            self._known.wait()
        if failure := self._failure:
            raise NoPrimary(str(failure), misconfigured=failure.misconfigured)
        return self._place

    def track(self, place: Place, cut: Callable[[], object], *, listens: bool) -> Link:
        link = Link(place, cut, listens, time.monotonic())
        with self._lock:
            self._links.add(link)
        self.knows()
        return link

    def doubt(self) -> None:
        """The node is silent, read-only or gone. Behind a proxy, that is the only sign of a failover."""
        if not self._sentinels:
            self._doubted_at = time.monotonic()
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
            elif self._is_named:
                self._resolve()
            self._cut_strays()
            time.sleep(_DNS_POLL_SECONDS if self._is_named else _SENTINEL_POLL_SECONDS)

    def _is_needed(self) -> bool:
        with self._lock:
            has_work = self._doubted_at or (self._links and (self._sentinels or self._is_named))
            if has_work or time.monotonic() - self._needed_at < _LINGER_SECONDS:
                return True
            self._running = False
            self._known.clear()
            if self._sentinels:
                self._sentinels.close()
            return False

    def _ask(self, sentinels: Sentinels) -> None:
        try:
            primary = sentinels.find_primary()
            if (place := Place(primary.host, primary.port)) != self._place:
                self._place = place
            self.has_replica, self._failure = primary.has_replica, None
        except NoPrimary as failure:
            self._failure = failure
        except Exception as error:  # a reply that no Sentinel would give must not end this thread
            sentinels.close()
            self._failure = NoPrimary(f"a reply cannot be read ({type(error).__name__})", misconfigured=True)
        self.silent_sentinels = len(sentinels.problems)
        self._known.set()

    def _resolve(self) -> None:
        host, port = self._place.host, self._place.port
        with suppress(OSError):
            resolved: set[object] = {
                at[:2] for *_, at in socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
            }
            # A balancer's name gives a changing few of its addresses, and that is no move.
            if self._resolved and self._resolved.isdisjoint(resolved):
                self._place = Place(host, port)
            self._resolved = resolved

    def _cut_strays(self) -> None:
        with self._lock:
            strays = {link for link in self._links if link.place is not self._place}
            if (doubted_at := self._doubted_at) and time.monotonic() - doubted_at > _CALM_SECONDS:
                strays |= {link for link in self._links if link.listens and link.opened < doubted_at}
                self._doubted_at = None
            self._links -= strays
        for link in strays:
            with suppress(OSError, RuntimeError):  # its socket or its event loop is closed already
                link.cut()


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
