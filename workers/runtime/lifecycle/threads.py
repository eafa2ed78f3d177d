"""A worker's threads. It cannot do without any of them, so the first that fails breaks it."""

import logging
import threading
import traceback
from collections.abc import Callable
from typing import Any

from busload.workers.engines.failures import EngineBroken

log = logging.getLogger(__name__)


class Threads:
    """Starts threads by name, and records why the worker must exit once one of them has failed."""

    def __init__(self) -> None:
        self.broken: str | None = None
        self.failed: set[str] = set()  # the threads that died or are stuck
        self.engine_is_to_blame = False  # and so no request is
        self._threads: dict[str, threading.Thread] = {}

    def start(self, name: str, duty: Callable[..., None], *arguments: Any) -> None:
        thread = threading.Thread(target=self._guard, args=(name, duty, *arguments), name=name, daemon=True)
        self._threads[name] = thread
        thread.start()

    def join(self, name: str, timeout: float | None) -> None:
        self._threads[name].join(timeout)

    def is_alive(self, name: str) -> bool:
        return name in self._threads and self._threads[name].is_alive()

    def fail(self, why: str, thread: str | None = None) -> None:
        """Break the worker. The first reason stands."""
        log.error("%s; exiting", why)
        if thread:
            self.failed.add(thread)
        self.broken = self.broken or why

    def _guard(self, name: str, duty: Callable[..., None], *arguments: Any) -> None:
        try:
            duty(*arguments)
        except EngineBroken as error:
            self.engine_is_to_blame = True
            self.fail(str(error), name)
        except BaseException as error:
            trace = "".join(traceback.format_tb(error.__traceback__))
            log.error("%s in the %s thread\n%s", type(error).__name__, name, trace.rstrip())
            self.fail(f"the {name} thread died", name)
