"""The Lua scripts, ready to send."""

import hashlib
from dataclasses import dataclass
from importlib.resources import files

_FOLDER = files("busload.store.lua")
_SHARED = (_FOLDER / "shared.lua").read_text()


@dataclass(frozen=True, eq=False)
class Script:
    source: str
    sha: str


def _script(name: str, *, when_full: bool = True, preamble: str = "") -> Script:
    # The scripts make up their own keys, which Redis Cluster cannot allow.
    flags = "no-cluster,allow-oom" if when_full else "no-cluster"
    source = f"#!lua flags={flags}\n{preamble}\n{_SHARED}\n{(_FOLDER / f'{name}.lua').read_text()}"
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())


# A full Redis refuses new work, and nothing else.
ADMIT = _script("admit", when_full=False, preamble="local REDIS_FULL = false")
ADMIT_WHEN_FULL = _script("admit", preamble="local REDIS_FULL = true")
CANCEL = _script("cancel")
CLAIM = _script("claim")
DEAD = _script("dead")
MODELS = _script("models")
OUTBOX = _script("outbox")
PROGRESS = _script("progress")
READ = _script("read")
RECONCILE = _script("reconcile")
REGISTER = _script("register")
RELEASE = _script("release")
RENEW = _script("renew")
SET_DEFAULT = _script("set_default")
SETTLE = _script("settle")
SURVEY = _script("survey")
UNREGISTER = _script("unregister")
