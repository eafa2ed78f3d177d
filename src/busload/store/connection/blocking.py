"""A blocking connection to Redis, for workers and commands."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import redis

from busload.errors import ConfigurationError
from busload.store import scripts
from busload.store.connection.address import Address
from busload.store.connection.diagnosis import REDIS_ERRORS, diagnose, is_read_only
from busload.store.connection.primary import watch_of
from busload.store.connection.replicas import (
    TooFewReplicas,
    describe_shortage,
    replicas_needed,
    wait_commands,
)
from busload.store.connection.sockets import blocking_socket
from busload.store.scripts import Script, Words, transaction

_PIECE_BYTES = 256 * 2**10


class Connection:
    """Opens itself when used. It never repeats a call: only the caller knows whether that is safe."""

    def __init__(self, address: Address, timeout: float = 5.0) -> None:
        self.address = address
        self._connection = blocking_socket(address, timeout)
        self._timeout = timeout
        self._lock = threading.Lock()
        self._open = False

    def run(self, script: Script, arguments: Any, values: Sequence[bytes] = ()) -> Any:
        command = script.command(arguments, values)
        with self._diagnosed():
            try:
                reply = self._call(*command)
            except redis.exceptions.NoScriptError:
                self._call("SCRIPT", "LOAD", script.source)
                reply = self._call(*command)
            waits = script.replicated and replicas_needed(self.address)
            if waits and (replicas := self._wait_for_replicas()) < replicas_needed(self.address):
                cause = describe_shortage(self.address, replicas)
                raise TooFewReplicas(f"{cause}, so a failover could undo this")
            return reply

    def query(self, *commands: Words) -> list[Any]:
        """Small commands, run as one. Unlike `call`, it checks the format, and works in a full Redis."""
        replies: list[Any] = self.run(scripts.QUERY, [transaction(*commands)])[0]
        return replies

    def call(self, *command: Any) -> Any:
        """A plain command. A large value takes Redis several times as long to pass through a script."""
        with self._diagnosed():
            return self._call(*command)

    def pipeline(self, commands: Sequence[Words]) -> list[Any]:
        """Plain commands, with one round trip. Redis may serve others between them."""
        with self._diagnosed():
            self._connection.send_packed_command(self._connection.pack_commands(commands))
            self._open = True
            return [self._connection.read_response() for _ in commands]

    def count_replicas(self) -> int:
        """How many replicas have every write so far. It waits a while for `min_replicas` of them."""
        with self._diagnosed():
            return self._wait_for_replicas()

    def is_connected(self) -> bool:
        """Whether the next call will reach the same Redis as the last, with nothing lost between them."""
        with self._diagnosed():
            return self._open

    def ping(self) -> None:
        self.call("PING")

    def info(self) -> dict[str, str]:
        """The fields of INFO, or none of them if this user may not ask."""
        with suppress(ConfigurationError), self._diagnosed():
            lines = self._call("INFO").decode(errors="replace").splitlines()
            return dict(line.split(":", 1) for line in lines if ":" in line)
        return {}

    def listen(self, channels: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """Yield each message with its channel, and b"" once subscribed to it, until the connection fails."""
        self._connection.is_subscriber = True
        with self._diagnosed():
            reply = self._call("SUBSCRIBE", *channels)
            while True:
                if reply[0] in (b"subscribe", b"message"):
                    yield reply[1].decode(), reply[2] if reply[0] == b"message" else b""
                if not self._connection.can_read(timeout=2):
                    # If the connection has died silently, the read below times out.
                    self._connection.send_command("PING")
                reply = self._connection.read_response()

    def close(self) -> None:
        self._connection.disconnect()
        self._open = False

    def _wait_for_replicas(self) -> int:
        *_, replicas = (self._call(*command) for command in wait_commands(self.address, self._timeout / 2))
        return int(replicas)

    def _close_if_stale(self) -> None:
        """Redis may have restarted or hung up since the last call, and that should not fail the next one."""
        with suppress(*REDIS_ERRORS):
            if not (self._open and self._connection.can_read(timeout=0)):
                return
        self.close()

    def _call(self, *command: Any) -> Any:
        # The timeout applies to each piece sent and to each read, so the time allowed follows the size.
        parts = [memoryview(part) for part in self._connection.pack_command(*command)]
        self._connection.send_packed_command(
            [part[at : at + _PIECE_BYTES] for part in parts for at in range(0, len(part), _PIECE_BYTES)]
        )
        self._open = True
        return self._connection.read_response()

    @contextmanager
    def _diagnosed(self) -> Iterator[None]:
        with self._lock:
            self._close_if_stale()
            try:
                yield
            except REDIS_ERRORS as error:
                self.close()
                if is_read_only(error) or isinstance(error, redis.TimeoutError):
                    watch_of(self.address).suspect_failover()
                raise diagnose(error, self.address) from None
