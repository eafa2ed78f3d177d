"""Asks the Sentinels which Redis is the primary.

redis-py's own discovery believes the first Sentinel that answers, and one that was cut off names the old
primary. So this asks them all, and believes the latest election.
"""

import time
from dataclasses import dataclass
from typing import Any

import redis

from busload.store.connection.address import Address
from busload.store.connection.diagnosis import REDIS_ERRORS, NoPrimary, describe

_TIMEOUT_SECONDS = 1.0
# Sentinels that are set up anew count their elections from 0 again.
_EPOCH_MEMORY_SECONDS = 10.0


@dataclass(frozen=True, order=True)
class Primary:
    epoch: int  # of the election that chose it
    host: str
    port: int
    has_replica: bool = False  # a healthy one. Between Sentinels that disagree, it has


class Sentinels:
    """The Sentinels of one address. For one thread."""

    def __init__(self, address: Address) -> None:
        self.problems: dict[str, str] = {}  # by their places, why some gave no answer last time
        self._address = address
        timeouts = {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": _TIMEOUT_SECONDS}
        kind: Any = redis.SSLConnection if address.tls else redis.Connection
        self._connections = {
            at.location: kind(host=at.host, port=at.port, decode_responses=True, **at.options, **timeouts)
            for at in address.sentinels
        }
        self._latest: Primary | None = None
        self._named_at = 0.0

    def find_primary(self) -> Primary:
        """If none answers, the last that they named. Raises `NoPrimary` if they have never named one."""
        answers, misconfigured = [], False
        self.problems = {}
        for place, connection in self._connections.items():
            try:
                answers.append(self._ask(connection))
            except REDIS_ERRORS as error:
                connection.disconnect()
                advice = self._misconfiguration(error)
                misconfigured |= advice is not None
                self.problems[place] = advice or describe(error, self._address)
        if answers:
            newest, now = max(answers), time.monotonic()
            is_older = self._latest and newest.epoch < self._latest.epoch
            if not is_older or now - self._named_at > _EPOCH_MEMORY_SECONDS:
                self._latest, self._named_at = newest, now
        if self._latest is None:
            raise NoPrimary(self.describe_problems(), misconfigured=misconfigured)
        return self._latest

    def describe_problems(self) -> str:
        places: dict[str, list[str]] = {}
        for place, problem in self.problems.items():
            places.setdefault(problem, []).append(place)
        return "; ".join(f"{', '.join(where)}: {problem}" for problem, where in places.items())

    def why_no_failover(self) -> str | None:
        """Why the Sentinels could not agree on a failover now, if one that answered says so."""
        for place, connection in self._connections.items():
            if place not in self.problems:
                try:
                    _call(connection, "CKQUORUM", self._address.master)
                except REDIS_ERRORS as error:
                    if str(error).startswith("NOQUORUM"):
                        return str(error).removeprefix("NOQUORUM ")
        return None

    def close(self) -> None:
        for connection in self._connections.values():
            connection.disconnect()

    def _ask(self, connection: redis.Connection) -> Primary:
        # The epoch first, so that the address is no older. Until a failover ends, MASTER shows the old one.
        master = _by_name(_call(connection, "MASTER", self._address.master))
        if not (place := _call(connection, "GET-MASTER-ADDR-BY-NAME", self._address.master)):
            raise redis.ResponseError("No such master")
        replicas = []
        if self._address.min_replicas is None and master["num-slaves"] != "0":
            replicas = _call(connection, "REPLICAS", self._address.master)
        has_replica = any(_is_healthy(_by_name(replica), master, place) for replica in replicas)
        return Primary(int(master["config-epoch"]), place[0], int(place[1]), has_replica)

    def _misconfiguration(self, error: Exception) -> str | None:
        """What to mend, if the error is one that waiting does not end."""
        text = describe(error, self._address)
        if isinstance(error, redis.AuthenticationError):
            return "the login was refused, so check sentinel_password and sentinel_username"
        if "CERTIFICATE_VERIFY_FAILED" in text:
            return f"the certificate is not trusted ({text}), so set ssl_ca_certs"
        if text.startswith("No such master"):
            return "no master of that name is monitored"
        if "sentinel|replicas" in text:
            return "the user lacks +sentinel|replicas, so grant that, or set min_replicas"
        if text.startswith("unknown command"):
            return "this is no Sentinel, so give the Sentinels' ports"
        return text if isinstance(error, redis.ResponseError) else None


def _is_healthy(replica: dict[str, str], master: dict[str, str], primary: list[str]) -> bool:
    """Whether it is up and follows the primary, or is about to take over from one that is cut off."""
    if "promoted" in replica["flags"]:  # until it is named, what the old primary takes would be lost
        return [replica["ip"], replica["port"]] != primary
    # A deposed primary is listed before it has ever answered as a replica.
    if replica["flags"] != "slave" or replica["role-reported"] != "slave" or replica["master-host"] == "?":
        return False
    unlinked_ms = int(replica["master-link-down-time"])  # negative if it never had a link
    return unlinked_ms >= 0 and (
        unlinked_ms <= int(master["down-after-milliseconds"]) or "down" in master["flags"]
    )


def _by_name(fields: list[str]) -> dict[str, str]:
    return dict(zip(fields[::2], fields[1::2], strict=True))


def _call(connection: redis.Connection, *command: str) -> Any:
    connection.send_command("SENTINEL", *command)
    return connection.read_response()
