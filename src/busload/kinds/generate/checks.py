"""Whether a request's constraints can be enforced, and how much of each."""

import hashlib
import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from functools import cache, lru_cache

import orjson

from busload.errors import InvalidRequest
from busload.kinds.generate import checker, trial
from busload.kinds.generate.constraints import ANY_OBJECT, Constraint
from busload.wire.shares import Pool

_CACHE_SIZE = 512

Named = Mapping[str, Constraint]  # by the parameter that gave each


def start(constraints: Named, tenant: str) -> Future[None] | None:
    """None if they are known to be good."""
    slot = _cache_slot(_digest(constraints), os.getpid())
    if slot and slot[-1].done() and not _error(slot[-1], constraints):
        return None
    outcome: Future[None] = Future()  # its own, though many requests may share the verdict
    turns, lock = _turns(os.getpid())

    def begin() -> None:
        if outcome.set_running_or_notify_cancel():
            _verdict(constraints).add_done_callback(pass_on)

    def pass_on(done: Future[checker.Verdict]) -> None:
        if error := _error(done, constraints):
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    def leave(_: Future[None]) -> None:
        with lock:
            turns.leave(outcome, tenant)

    outcome.add_done_callback(leave)
    with lock:
        turns.enqueue(outcome, tenant, 1, begin)
    return outcome


def enforced_sources(constraints: Named) -> list[str]:
    """The source of each, as it is enforced. It waits, unless `start` came first."""
    verdict = _verdict(constraints)
    if error := _error(verdict, constraints):
        raise error
    sources = dict(zip(_strict_first(constraints), verdict.result().results, strict=False))
    return [sources.get(name, ANY_OBJECT) for name in constraints]


def _strict_first(constraints: Named) -> list[str]:
    """So a check that reaches a limit among the others has done all that it must."""
    return sorted(constraints, key=lambda name: not constraints[name].is_strict)


def _digest(constraints: Named) -> bytes:
    return hashlib.sha256(orjson.dumps([constraints[name] for name in _strict_first(constraints)])).digest()


def _verdict(constraints: Named) -> Future[checker.Verdict]:
    slot = _cache_slot(_digest(constraints), os.getpid())
    if not slot or (slot[-1].done() and slot[-1].exception()):
        calls = [(constraints[name],) for name in _strict_first(constraints)]
        slot[:] = [checker.run(trial.enforceable, calls)]
    return slot[-1]


@cache
def _turns(pid: int) -> tuple[Pool[Future[None]], "threading.RLock"]:
    return Pool(checker.AT_ONCE), threading.RLock()


@lru_cache(_CACHE_SIZE)
def _cache_slot(digest: bytes, pid: int) -> list[Future[checker.Verdict]]:
    """The place for a verdict. A forked process has its own, since nothing there would finish one."""
    return []


def _error(verdict: Future[checker.Verdict], constraints: Named) -> BaseException | None:
    if error := verdict.exception():
        return error
    results, problem, is_unfinished = verdict.result()
    if problem is None:
        return None
    param = _strict_first(constraints)[len(results)]
    if is_unfinished and not constraints[param].is_strict:
        return None
    return InvalidRequest(f"{param}: {problem}", param=param)
