"""The Lua scripts, ready to send."""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from itertools import groupby
from operator import itemgetter
from typing import Any

import orjson

from busload.store import keys, records
from busload.store.migration import OLD_KEYS
from busload.wire import tenants
from busload.wire.messages import ADMITTED_PATTERN

Words = Sequence[str | int]  # a plain command

# A message or result past this size travels apart from the small ones, so that it delays none of them.
LARGE_BYTES = 64 * 2**10
# By lane, the part of Redis's memory that results may fill. The later lanes leave the first some room.
KEPT_PARTS = (0.75, 0.5, 0.5, 0.5)

_LUA = "busload.store.lua"

# What a script may name as $NAME.
_CONSTANTS = {name: value for name, value in vars(keys).items() if name.isupper()} | {
    "ADMITTED_PATTERN": ADMITTED_PATTERN,
    "BARE_RECORD_MS": records.BARE_RECORD_MS,
    "COMPLETION_COST": tenants.COMPLETION_COST,
    "DEATHS_OF_A_SUSPECT": records.DEATHS_OF_A_SUSPECT,
    "HEAD_START_TOKENS": tenants.HEAD_START_TOKENS,
    "KEPT_PARTS": KEPT_PARTS,
    "LARGE_BYTES": LARGE_BYTES,
    "OLD_KEYS": OLD_KEYS,
    "PACKED_RECORD": records.PACKED_RECORD,
    "REDIS_FULL": False,
    "TENANT_HEADER": tenants.TENANT_HEADER,
    "UNLISTED": tenants.UNLISTED,
    "USAGE_DAYS": tenants.USAGE_DAYS,
}


def _source(package: str, path: str, included: set[str]) -> str:
    """A Lua file, with each `#include NAME` replaced by lib/NAME.lua the first time that it comes."""

    def expand(line: re.Match[str]) -> str:
        if line[1] in included:
            return ""
        included.add(line[1])
        return _source(_LUA, f"lib/{line[1]}", included)

    return re.sub(r"(?m)^#include (\w+)$", expand, (files(package) / f"{path}.lua").read_text())


def _literal(value: Any) -> str:
    if isinstance(value, tuple):
        return "({" + ", ".join(map(_literal, value)) + "})"
    return f" [==[{value}]==] " if isinstance(value, str) else str(value).lower()


class Script:
    """A `replicated` one makes a promise or shows a result, so its reply waits for `min_replicas`.

    A full Redis refuses only one that `needs_room`. The same script then runs as `when_full`.
    """

    def __init__(
        self,
        name: str,
        *,
        replicated: bool = False,
        needs_room: bool = False,
        encode: Callable[[Any], bytes] = orjson.dumps,
        package: str = _LUA,
        **constants: Any,
    ) -> None:
        self.replicated, self._encode = replicated, encode
        self.when_full = Script(name, encode=encode, REDIS_FULL=True) if needs_room else None
        # The scripts make up their own keys, which Redis Cluster cannot allow.
        flags = "no-cluster" if needs_room else "no-cluster,allow-oom"
        constants = _CONSTANTS | constants
        code = _source(package, name, set())
        code = re.sub(r"\$([A-Z_]+)", lambda found: _literal(constants[found[1]]), code)
        self.source = f"#!lua flags={flags}\n{code}"
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()

    def command(self, arguments: Any, values: Sequence[bytes]) -> tuple[Any, ...]:
        return "EVALSHA", self.sha, 0, self._encode(arguments), *values


class KeyCommand:
    """A plain command that takes many keys, for which a script would take Redis several times as long."""

    def __init__(self, name: str, *, replicated: bool = False) -> None:
        self._name, self.replicated = name, replicated

    def command(self, arguments: Sequence[str], values: Sequence[bytes]) -> tuple[Any, ...]:
        return self._name, *arguments


def transaction(*run: Words, expect: Iterable[tuple[Words, str | int | None]] = ()) -> dict[str, Any]:
    """An entry for `QUERY` or `COMMIT`. None stands for an expected nil."""
    return {"run": run, "expect": [(words, False if reply is None else reply) for words, reply in expect]}


def milliseconds(time_reply: Sequence[bytes]) -> int:
    return int(time_reply[0]) * 1000 + int(time_reply[1]) // 1000


def as_dict(fields: Sequence[bytes]) -> dict[bytes, bytes]:
    """A hash, as Redis replies with it."""
    return dict(zip(fields[::2], fields[1::2], strict=True))


def _in_runs(admissions: Sequence[tuple[bytes, Any]]) -> bytes:
    """Neighbours with the same route share one copy of it."""
    runs = [
        {"route": orjson.Fragment(route), "requests": [request for _, request in run]}
        for route, run in groupby(admissions, key=itemgetter(0))
    ]
    return orjson.dumps(runs)


# For producers.
ADMIT = Script("admit", replicated=True, needs_room=True, encode=_in_runs)
UPLOAD_MESSAGE = Script("upload", needs_room=True)
READ = Script("read", replicated=True)
CANCEL = Script("cancel", replicated=True)
RELEASE = Script("release")
MGET = KeyCommand("MGET", replicated=True)
UNLINK = KeyCommand("UNLINK")

# For workers.
BACKLOG = Script("backlog")
CLAIM = Script("claim")
UPLOAD_RESULT = Script("upload")
SETTLE = Script("settle")
RECONCILE = Script("reconcile")
HEARTBEAT = Script("heartbeat")
OUTBOX = Script("outbox", replicated=True)

# For anyone.
TICK = Script("tick")
SURVEY = Script("survey")
PURGE = Script("purge")
SORT = Script("sort")
SWEEP = Script("sweep")
PERMISSIONS = Script("permissions")
QUERY = Script("transact")
COMMIT = Script("transact", replicated=True)
HAS_ROOM = Script("transact", needs_room=True)
