"""The Lua scripts, ready to send."""

import hashlib
import re
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import orjson

from busload.store import keys
from busload.wire import tenants
from busload.wire.messages import ID_PATTERN
from busload.wire.models import VERSION_WAIT, queue_name

# A message or result past this size travels apart from the small ones, so that it delays none of them.
LARGE_BYTES = 64 * 2**10

_TEXTS = {name: value for name, value in vars(keys).items() if name.isupper()} | {
    "DEFAULT_TENANT": tenants.DEFAULT_TENANT,
    "ID_PATTERN": ID_PATTERN,
    "TASK_QUEUE": queue_name("task", ""),
    "TENANT_HEADER": tenants.TENANT_HEADER,
    "UNLISTED": tenants.UNLISTED,
}
_NUMBERS = {
    "COMPLETION_COST": tenants.COMPLETION_COST,
    "CONTENDERS": tenants.CONTENDERS,
    "FEW_MESSAGES": tenants.FEW_MESSAGES,
    "FIRST_VERSION_WITH_TENANTS": tenants.FIRST_VERSION_WITH_TENANTS,
    "HEAD_START_TOKENS": tenants.HEAD_START_TOKENS,
    "LARGE_BYTES": LARGE_BYTES,
    "USAGE_DAYS": tenants.USAGE_DAYS,
    "VERSION_WAIT": VERSION_WAIT,
}

_FOLDER = files("busload.store.lua")
# Each may use those before it.
_SHARED_PARTS = [
    "basics",
    "tenants",
    "shares",
    "lists",
    "withdrawn",
    "kept",
    "usage",
    "dead_letters",
    "requests",
    "limits",
    "stock",
    "versions",
    "standby",
]
_SHARED = "".join(f"local {name} = [==[{value}]==]\n" for name, value in _TEXTS.items())
_SHARED += "".join(f"local {name} = {value}\n" for name, value in _NUMBERS.items())
_SHARED += "".join((_FOLDER / f"shared/{part}.lua").read_text() for part in _SHARED_PARTS)


def _words(code: str) -> set[str]:
    return set(re.findall(r"\w+", re.sub(r"-- .*", "", code)))


# The shared code, cut before each statement at the top level: the names that it defines, its words and its
# text.
_STATEMENTS = [
    (_words(re.split(r"[=(\n]", text)[0]) - {"local", "function"}, _words(text), text)
    for text in re.split(r"(?m)^(?=local )", _SHARED)
]


def _link(body: str) -> str:
    """A script with the shared code that it uses. Lua builds each function anew on every run, used or not."""
    used, parts = _words(body), [body]
    for names, words, text in reversed(_STATEMENTS):
        if names & used:
            used |= words
            parts.append(text)
    return "".join(reversed(parts))


class Script:
    def __init__(
        self,
        name: str,
        *,
        when_full: bool = True,
        preamble: str = "",
        encode: Callable[[Any], bytes] = orjson.dumps,
    ) -> None:
        # The scripts make up their own keys, which Redis Cluster cannot allow.
        flags = "no-cluster,allow-oom" if when_full else "no-cluster"
        self.source = f"#!lua flags={flags}\n{preamble}\n{_link((_FOLDER / f'{name}.lua').read_text())}"
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()
        self._encode = encode

    def command(self, arguments: Any, values: Sequence[bytes]) -> tuple[Any, ...]:
        return "EVALSHA", self.sha, 0, self._encode(arguments), *values


class KeyCommand:
    """A plain command, for which a script would take Redis several times as long.

    If it `takes_many`, a call's entry is a key. Otherwise it is all the arguments of a command of its own.
    """

    def __init__(self, name: str, *, takes_many: bool = True) -> None:
        self._name, self.takes_many = name, takes_many

    def command(self, arguments: Sequence[str], values: Sequence[bytes]) -> tuple[Any, ...]:
        return self._name, *arguments


def _by_route(entries: Sequence[dict[str, Any]]) -> bytes:
    """Admissions in columns, with what they have in common given once: Lua is slow to build tables."""
    own = ("id", "digest", "items", "bytes", "tokens")
    routes: dict[bytes, int] = {}
    columns: dict[str, list[Any]] = {name: [] for name in ("route", *own)}
    for entry in entries:
        route = entry.copy()
        for name in own:
            columns[name].append(str(route.pop(name, 0)))
        columns["route"].append(routes.setdefault(orjson.dumps(route), len(routes) + 1))
    return orjson.dumps(columns | {"routes": list(map(orjson.Fragment, routes))})


GET = KeyCommand("MGET")
SLICE = KeyCommand("GETRANGE", takes_many=False)
UNLINK = KeyCommand("UNLINK")

# A full Redis refuses new work, and nothing else.
ADMIT = Script("requests/admit", when_full=False, preamble="local REDIS_FULL = false", encode=_by_route)
UPLOAD = Script("requests/upload", when_full=False, preamble="local REDIS_FULL = false")
WHEN_FULL = {
    ADMIT: Script("requests/admit", preamble="local REDIS_FULL = true", encode=_by_route),
    UPLOAD: Script("requests/upload", preamble="local REDIS_FULL = true"),
}

ALIAS = Script("registry/alias")
CANCEL = Script("requests/cancel")
CHOOSE_VERSION = Script("registry/choose_version")
CLAIM = Script("leases/claim")
CLEAR_TENANT = Script("roster/clear")
COUNT_STRANDED = Script("stranded/count")
DEAD = Script("dead")
DIGESTS = Script("digests")
FETCH = Script("leases/fetch")
FLEET = Script("fleet")
GIVE_UP = Script("registry/give_up")
HAS_ROOM = Script("has_room", when_full=False)
HISTORY = Script("requests/history")
KEEP_TOKENIZER = Script("registry/keep_tokenizer")
MODELS = Script("registry/models")
OUTBOX = Script("leases/outbox")
OUTLOOK = Script("registry/outlook")
PERMISSIONS = Script("permissions")
READ = Script("requests/read")
READ_ROSTER = Script("roster/read")
RECONCILE = Script("leases/reconcile")
REGISTER = Script("registry/register")
RELEASE = Script("requests/release")
RENEW = Script("leases/renew")
RESTORE = Script("registry/restore")
RETAINED = Script("requests/retained")
RETIRE_USAGE = Script("usage/retire")
SEARCH_STRANDED = Script("stranded/search")
SET_DEFAULT = Script("registry/set_default")
SETTLE = Script("leases/settle")
SURVEY = Script("survey")
TENANTS_SEEN = Script("roster/seen")
TOKENIZERS = Script("registry/tokenizers")
UNREGISTER = Script("registry/unregister")
USAGE = Script("usage/days")
USAGE_TOTALS = Script("usage/totals")
WRITE_ROSTER = Script("roster/write")

# With `min_replicas`, the replies to these wait for the replicas: each makes a promise, or shows a result.
REPLICATED = {
    ADMIT,
    ALIAS,
    CANCEL,
    CHOOSE_VERSION,
    DIGESTS,
    HISTORY,
    OUTBOX,
    READ,
    RETAINED,
    SET_DEFAULT,
    WRITE_ROSTER,
}
