"""Child processes for work on a caller's constraint, which may take any time or overflow the stack.

llguidance can be neither interrupted nor kept from overflowing, and Python's regular expressions hold the
GIL. A child starts on first use, serves many jobs, and ends with its parent.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from busload.errors import ConfigurationError
from busload.kinds.generate.schemas import Unsupported
from busload.wire.limits import MAX_CHECK_SECONDS

AT_ONCE = 5  # of which one tenant may use four

# Half the smallest stack that glibc gives a thread, so what passes here is safe in an engine.
_STACK_BYTES = 2**20
_PROBLEM_CHARS = 600
_READY = b"ready\n"
_OVERFLOWS = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT, -signal.SIGILL)

# Raises `Unsupported` to say what is wrong with its arguments. The child finds it by its name.
Check = Callable[..., Any]


class Verdict(NamedTuple):
    results: list[Any]  # of the calls before the first that had a problem
    problem: str | None = None
    is_unfinished: bool = False  # whether that is only that the call could not be seen through


def run(check: Check, calls: Sequence[tuple[Any, ...]]) -> Future[Verdict]:
    """Run a check on each set of arguments, in `MAX_CHECK_SECONDS` of CPU time for them all.

    The future fails with a `ConfigurationError` if no child can do it.
    """
    try:
        return _threads(os.getpid()).submit(_ask, check, calls)
    except RuntimeError as error:  # the main thread has ended, and others go on
        failed: Future[Verdict] = Future()
        failed.set_exception(ConfigurationError(f"could not check a constraint: {error}"))
        return failed


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    """Each has a child. A forked process has none of its parent's threads, so it makes its own."""
    return ThreadPoolExecutor(AT_ONCE, "busload-checker")


_mine = threading.local()


def _ask(check: Check, calls: Sequence[tuple[Any, ...]]) -> Verdict:
    for _ in range(2):  # something may have killed the child since its last job
        with suppress(OSError):
            if not getattr(_mine, "child", None) or _mine.child.has_ended:
                _mine.child = _Child()
            child: _Child = _mine.child
            return child.ask(check, calls)
    raise ConfigurationError(f"could not run {sys.executable!r} to check a constraint")


class _Child:
    """Raises `OSError` for a failure that is not the job's fault."""

    def __init__(self) -> None:
        if "python" not in Path(sys.executable or "").name.lower():
            raise OSError("Python is embedded in another program")
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as checker; checker.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a panic would quote the constraint
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the parent
        )
        assert self._process.stdin and self._process.stdout
        self._jobs, self._verdicts = self._process.stdin, self._process.stdout
        if self._verdicts.readline() != _READY:
            self._process.kill()
            self._process.communicate()
            raise OSError("the child did not start")

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def ask(self, check: Check, calls: Sequence[tuple[Any, ...]]) -> Verdict:
        pickle.dump((check, calls), self._jobs)
        self._jobs.flush()
        results: list[Any] = []
        for _ in calls:
            try:
                result, problem, is_unfinished = pickle.load(self._verdicts)
            except (EOFError, pickle.UnpicklingError):
                problem, is_unfinished = self._cause_of_death(), True
            if problem:
                return Verdict(results, problem, is_unfinished)
            results.append(result)
        return Verdict(results)

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        if status == -signal.SIGPROF:
            return f"checking it takes more than the limit of {MAX_CHECK_SECONDS} s; simplify it"
        if status in _OVERFLOWS:
            return "it is too deep to compile; use fewer properties, or shorter chains of $refs or rules"
        raise OSError("the child was killed")


def serve() -> None:
    """A child's whole life."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_do_jobs).start()


def _do_jobs() -> None:
    jobs, verdicts = sys.stdin.buffer, sys.stdout.buffer
    verdicts.write(_READY)
    verdicts.flush()
    while True:
        try:
            check, calls = pickle.load(jobs)
        except EOFError:
            return
        # CPU time, so that a busy machine refuses no more than an idle one.
        signal.setitimer(signal.ITIMER_PROF, MAX_CHECK_SECONDS)
        for arguments in calls:
            result, problem, is_unfinished = None, None, False
            try:
                result = check(*arguments)
            except Unsupported as error:
                problem = str(error)[:_PROBLEM_CHARS]
            except BaseException as error:  # a panic in Rust is no `Exception`
                problem, is_unfinished = f"it could not be checked ({type(error).__name__})", True
            pickle.dump((result, problem, is_unfinished), verdicts)
            verdicts.flush()
            if problem:
                break
        signal.setitimer(signal.ITIMER_PROF, 0)
