"""A worker's threads. It cannot do without any of them, so the first that fails breaks it."""

import logging
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

log = logging.getLogger(__name__)


class Threads:
    """Starts threads by name, and records why the worker must exit once one of them has failed."""

    def __init__(self) -> None:
        self.broken: str | None = None
        self.failed: set[str] = set()  # the threads that died or are stuck
        self.culprit: str | None = None  # the queue of the model that broke it, if that is known
        self._threads: dict[str, threading.Thread] = {}

    def start(self, name: str, duty: Callable[..., None], *arguments: Any) -> None:
        thread = threading.Thread(target=self._guard, args=(name, duty, *arguments), name=name, daemon=True)
        thread.start()
        self._threads[name] = thread

    def join(self, name: str, timeout: float | None) -> None:
        self._threads[name].join(timeout)

    def join_all(self, prefix: str, timeout: float) -> bool:
        """Whether those whose names begin so have ended in time."""
        give_up = time.monotonic() + timeout
        threads = [thread for name, thread in list(self._threads.items()) if name.startswith(prefix)]
        for thread in threads:
            thread.join(max(0.0, give_up - time.monotonic()))
        return not any(thread.is_alive() for thread in threads)

    def fail(self, why: str, thread: str | None = None, culprit: str | None = None) -> None:
        """Break the worker. The first reason stands."""
        log.error("%s; exiting", why)
        if thread:
            self.failed.add(thread)
        if not self.broken:
            self.broken, self.culprit = why, culprit

    def _guard(self, name: str, duty: Callable[..., None], *arguments: Any) -> None:
        try:
            duty(*arguments)
        except BaseException as error:
            log_crash(error, name)
            self.fail(f"the {name} thread died", name)


def log_crash(error: BaseException, thread: str) -> None:
    """Without its message, which can quote a caller's text."""
    trace = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s in the %s thread\n%s", type(error).__name__, thread, trace.rstrip())
