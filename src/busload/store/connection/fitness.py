"""Whether a Redis is fit for busload: its version, persistence, eviction and permissions."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Literal

from pydantic import BaseModel

from busload.errors import BusloadError, ConfigurationError
from busload.store import keys, scripts
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.connection.diagnosis import NoPrimary
from busload.store.connection.replicas import shortage
from busload.store.connection.replication import Replication
from busload.store.connection.sentinels import Sentinels
from busload.wire.models import queue_name

log = logging.getLogger(__name__)

_OLDEST_VERSION = 7
_ACL = "~* &* +@all -@dangerous"

# What the scripts, the clients and Celery call, by the number of arguments that follow the key. Early
# releases of Redis 7 do not check that number before they look for keys among the arguments.
KEYED_COMMANDS = {
    0: "DEL EXISTS GET HGETALL HKEYS HLEN HVALS LLEN LPOP MGET PERSIST PEXPIRETIME PTTL RPOP SCARD "
    "SMEMBERS STRLEN UNLINK XLEN ZCARD ZPOPMIN",
    1: "BRPOP HDEL HEXISTS HGET HMGET HSTRLEN LINDEX LPUSH PEXPIRE PEXPIREAT RPUSH SADD SET SETNX SREM XDEL "
    "ZREM ZSCORE",
    2: "GETRANGE HINCRBY HSET HSETNX LRANGE LREM LSET LTRIM SETRANGE XRANGE XTRIM ZADD ZCOUNT ZRANGE",
    3: "XADD",
}
_OTHER_COMMANDS = (
    ("TIME",),
    ("SCAN", "0"),
    ("MULTI",),
    ("EXEC",),
    ("LMOVE", keys.RECORD, keys.RECORD, "RIGHT", "LEFT"),
    ("RENAME", keys.RECORD, keys.RECORD),
    ("PUBLISH", keys.WORK, ""),
    ("SUBSCRIBE", keys.INBOX),
    ("PSUBSCRIBE", keys.INBOX),
)
# One of each family of names: a queue, Celery's results, and kombu's bindings and channels.
_NAMES = (
    ("GET", queue_name("embed", "")),
    ("GET", keys.RESULT),
    ("GET", keys.BINDING),
    ("PUBLISH", keys.RESULT, ""),
    ("PUBLISH", "/0.celery.pidbox", ""),
)


class RedisCheck(BaseModel):
    name: str
    outcome: Literal["passed", "unknown", "unsafe", "failed"]  # an unsafe Redis works, but can lose requests
    detail: str


def inspect_redis(connection: Connection) -> list[RedisCheck]:
    try:
        connection.ping()
        info = connection.info()
    except BusloadError as error:
        return [RedisCheck(name="connection", outcome="failed", detail=error.message)]
    return [_version(info), *_durability(info), _permissions(connection, info), *_failover(connection, info)]


def require_durability(info: Mapping[str, str], *, allow_eviction: bool) -> None:
    """Refuse a Redis that may evict, going by the fields of INFO, and warn of whatever else could be lost."""
    for check in _durability(info):
        # Some managed ones have a limit, and do not show it.
        evicts = check.name == "eviction" and check.outcome == "unsafe" and info.get("maxmemory") != "0"
        if evicts and not allow_eviction:
            raise ConfigurationError(f"{check.detail}, or pass --allow-eviction")
        if check.outcome == "unsafe":
            log.warning("%s", check.detail)
        elif check.outcome == "unknown":
            log.warning("cannot check Redis's %s: %s", check.name, check.detail)


def _durability(info: Mapping[str, str]) -> Iterator[RedisCheck]:
    """Whether it keeps what it has accepted, going by the fields of INFO."""
    match info.get("aof_enabled"):
        case None:
            yield _unknown("persistence")
        case "0":
            detail = "Redis has appendonly off: a restart loses what was accepted since its last snapshot"
            yield RedisCheck(name="persistence", outcome="unsafe", detail=detail)
        case _ if info.get("aof_last_write_status", "ok") != "ok":
            detail = "Redis could not write its append-only file; check its disk"
            yield RedisCheck(name="persistence", outcome="unsafe", detail=detail)
        case _:
            yield RedisCheck(name="persistence", outcome="passed", detail="appendonly is on")
    match info.get("maxmemory_policy"):
        case None:
            yield _unknown("eviction")
        case "noeviction":
            yield RedisCheck(name="eviction", outcome="passed", detail="noeviction")
        case str(policy):
            lost = "whole queues" if "allkeys" in policy else "results and the records that stop repeats"
            detail = f"Redis's maxmemory-policy is {policy}: when it is full, it can evict {lost}"
            yield RedisCheck(name="eviction", outcome="unsafe", detail=f"{detail}. Set it to noeviction")


def _version(info: Mapping[str, str]) -> RedisCheck:
    if not (version := info.get("valkey_version") or info.get("redis_version")):
        return _unknown("version")
    major = version.partition(".")[0]
    if major.isdigit() and int(major) < _OLDEST_VERSION:
        detail = f"{version}; busload needs version {_OLDEST_VERSION} or later"
        return RedisCheck(name="version", outcome="failed", detail=detail)
    return RedisCheck(name="version", outcome="passed", detail=version)


def _permissions(connection: Connection, info: Mapping[str, str]) -> RedisCheck:
    def failed(detail: str) -> RedisCheck:
        return RedisCheck(name="permissions", outcome="failed", detail=detail)

    if info.get("role", "master") != "master":
        return failed("this is a replica; give busload its primary")
    keyed = [(name, keys.RECORD, *"0" * n) for n, names in KEYED_COMMANDS.items() for name in names.split()]
    commands = [*keyed, *_OTHER_COMMANDS, *_NAMES]
    try:
        denied = [commands[position] for position in connection.run(scripts.PERMISSIONS, commands)]
    except BusloadError as error:
        return failed(error.message)
    if not denied:
        return RedisCheck(name="permissions", outcome="passed", detail="every command, key and channel")
    calls = [f"{command[0]} on {command[1]}*" if command in _NAMES else command[0] for command in denied]
    return failed(f"this user may not run {', '.join(calls)}; it needs `{_ACL}`")


def _failover(connection: Connection, info: Mapping[str, str]) -> Iterator[RedisCheck]:
    if replication := Replication.of(connection.address, info):
        if replication.sentinels:
            yield _sentinels(connection.address, replication.primary)
        yield _replicas(connection, replication)


def _sentinels(address: Address, primary: str) -> RedisCheck:
    with closing(Sentinels(address)) as sentinels, suppress(NoPrimary):
        sentinels.find_primary()
        if cause := sentinels.why_no_failover():
            return RedisCheck(name="sentinels", outcome="unsafe", detail=f"no failover can happen: {cause}")
    if sentinels.problems:
        detail = f"not every Sentinel answers ({sentinels.complaint()})"
        return RedisCheck(name="sentinels", outcome="unsafe", detail=detail)
    detail = f"all {len(address.sentinels)} answer and can reach a quorum; the primary is {primary}"
    return RedisCheck(name="sentinels", outcome="passed", detail=detail)


def _replicas(connection: Connection, replication: Replication) -> RedisCheck:
    needed = replication.min_replicas
    try:
        count = connection.count_replicas() if needed else replication.replicas
    except BusloadError as error:
        return RedisCheck(name="replicas", outcome="failed", detail=error.message)
    if count is None:
        return _unknown("replicas")
    if count < needed:
        detail = f"{shortage(connection.address, count)}, so new requests are refused"
        return RedisCheck(name="replicas", outcome="failed", detail=detail)
    if count == 0:
        return RedisCheck(name="replicas", outcome="unsafe", detail="no replica is online to take over")
    if replication.replicas == connection.address.min_replicas:
        detail = f"{needed} online, and min_replicas is {needed}: if any node fails, new requests are refused"
        return RedisCheck(name="replicas", outcome="unsafe", detail=detail)
    policy = (
        f"min_replicas is {needed}" if needed else "min_replicas is 0, so a failover can lose the last writes"
    )
    return RedisCheck(
        name="replicas", outcome="passed", detail=f"{replication.replicas or count} online; {policy}"
    )


def _unknown(name: str) -> RedisCheck:
    return RedisCheck(name=name, outcome="unknown", detail="INFO does not say, or this user lacks +info")
