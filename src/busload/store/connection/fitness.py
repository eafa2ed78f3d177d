"""Whether a Redis is fit for busload: its version, persistence, eviction and permissions."""

import logging
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Literal

from pydantic import BaseModel

from busload.errors import BusloadError, ConfigurationError
from busload.store import keys, scripts
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.connection.diagnosis import NoPrimary
from busload.store.connection.replicas import describe_shortage
from busload.store.connection.replication import Replication
from busload.store.connection.sentinels import Sentinels
from busload.wire.models import queue_name

log = logging.getLogger(__name__)

_OLDEST_VERSION = 7
_ACL = "~* &* +@all -@dangerous"

# What the scripts, the clients and Celery call, by the number of arguments that follow the key. Early
# releases of Redis 7 do not check that number before they look for keys among the arguments.
KEYED_COMMANDS = {
    0: "DEL EXISTS GET HGETALL HKEYS HLEN HVALS LLEN MGET PERSIST SMEMBERS STRLEN TYPE UNLINK XLEN ZCARD",
    1: "BRPOP DECRBY HDEL HGET HMGET LINDEX LPUSH MSET PEXPIRE PEXPIREAT RPUSH SADD SET SETNX SREM XDEL "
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
    ("COPY", keys.RECORD, keys.RECORD),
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


Outcome = Literal["passed", "unknown", "unsafe", "failed"]  # an unsafe Redis works, but can lose requests
Finding = tuple[Outcome, str]

_UNKNOWN: Finding = "unknown", "INFO does not say, or this user lacks +info"


class RedisCheck(BaseModel):
    name: str
    outcome: Outcome
    detail: str


def inspect_redis(connection: Connection) -> list[RedisCheck]:
    try:
        connection.ping()
        info = connection.info()
    except BusloadError as error:
        return [RedisCheck(name="connection", outcome="failed", detail=error.message)]
    findings = {"version": _version(info), **_durability(info), "permissions": _permissions(connection, info)}
    if replication := Replication.of(connection.address, info):
        if replication.sentinels:
            findings["sentinels"] = _sentinels(connection.address, replication.primary)
        findings["replicas"] = _replicas(connection, replication)
    return [RedisCheck(name=name, outcome=outcome, detail=why) for name, (outcome, why) in findings.items()]


def require_durability(info: Mapping[str, str], *, allow_eviction: bool) -> None:
    """Refuse a Redis that may evict, going by the fields of INFO, and warn of whatever else could be lost."""
    for name, (outcome, detail) in _durability(info).items():
        # Some managed ones have a limit, and do not show it.
        evicts = name == "eviction" and outcome == "unsafe" and info.get("maxmemory") != "0"
        if evicts and not allow_eviction:
            raise ConfigurationError(f"{detail}, or pass --allow-eviction")
        if outcome == "unsafe":
            log.warning("%s", detail)
        elif outcome == "unknown":
            log.warning("cannot check Redis's %s: %s", name, detail)


def _durability(info: Mapping[str, str]) -> dict[str, Finding]:
    return {"persistence": _persistence(info), "eviction": _eviction(info)}


def _persistence(info: Mapping[str, str]) -> Finding:
    if "aof_enabled" not in info:
        return _UNKNOWN
    if info["aof_enabled"] == "0":
        return "unsafe", "Redis has appendonly off: a restart loses what was accepted since its last snapshot"
    if info.get("aof_last_write_status", "ok") != "ok":
        return "unsafe", "Redis could not write its append-only file; check its disk"
    return "passed", "appendonly is on"


def _eviction(info: Mapping[str, str]) -> Finding:
    if (policy := info.get("maxmemory_policy")) is None:
        return _UNKNOWN
    if policy == "noeviction":
        return "passed", policy
    lost = "whole queues" if "allkeys" in policy else "results and the records that stop repeats"
    danger = f"Redis's maxmemory-policy is {policy}: when it is full, it can evict {lost}"
    return "unsafe", f"{danger}. Set it to noeviction"


def _version(info: Mapping[str, str]) -> Finding:
    if not (version := info.get("valkey_version") or info.get("redis_version")):
        return _UNKNOWN
    major = version.partition(".")[0]
    if major.isdigit() and int(major) < _OLDEST_VERSION:
        return "failed", f"{version}; busload needs version {_OLDEST_VERSION} or later"
    return "passed", version


def _permissions(connection: Connection, info: Mapping[str, str]) -> Finding:
    if info.get("role", "master") != "master":
        return "failed", "this is a replica; give busload its primary"
    keyed = [(name, keys.RECORD, *"0" * n) for n, names in KEYED_COMMANDS.items() for name in names.split()]
    commands = [*keyed, *_OTHER_COMMANDS, *_NAMES]
    try:
        denied = [commands[position] for position in connection.run(scripts.PERMISSIONS, commands)]
    except BusloadError as error:
        return "failed", error.message
    if not denied:
        return "passed", "every command, key and channel"
    calls = [f"{command[0]} on {command[1]}*" if command in _NAMES else command[0] for command in denied]
    return "failed", f"this user may not run {', '.join(calls)}; it needs `{_ACL}`"


def _sentinels(address: Address, primary: str) -> Finding:
    with closing(Sentinels(address)) as sentinels, suppress(NoPrimary):
        sentinels.find_primary()
        if cause := sentinels.why_no_failover():
            return "unsafe", f"no failover can happen: {cause}"
    if sentinels.problems:
        return "unsafe", f"not every Sentinel answers ({sentinels.describe_problems()})"
    return "passed", f"all {len(address.sentinels)} answer and can reach a quorum; the primary is {primary}"


def _replicas(connection: Connection, replication: Replication) -> Finding:
    needed = replication.min_replicas
    try:
        count = connection.count_replicas() if needed else replication.replicas
    except BusloadError as error:
        return "failed", error.message
    if count is None:
        return _UNKNOWN
    if count < needed:
        return "failed", f"{describe_shortage(connection.address, count)}, so new requests are refused"
    if count == 0:
        return "unsafe", "no replica is online to take over"
    policy = f"min_replicas is {needed}"
    if replication.replicas == connection.address.min_replicas:
        return "unsafe", f"{needed} online, and {policy}: if any node fails, new requests are refused"
    risk = "" if needed else ", so a failover can lose the last writes"
    return "passed", f"{replication.replicas or count} online; {policy}{risk}"
