"""How events, metrics, logs and traces hear of a worker's doings, without the drain loop knowing them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from busload.logs import without_text
from busload.store.claims import Verdict
from busload.workers.runtime.request import Request

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Call:
    """One model call: a batch, part of one that was split, or a step of generation."""

    id: str
    requests: Sequence[Request]
    size: int  # items
    tokens: int
    started: float  # on the monotonic clock
    seconds: float
    closed_by: str | None = None  # why the window closed, on a batch's first call
    padding: int = 0
    generated: int = 0  # new tokens, whatever becomes of their requests
    error: str | None = None  # "transient", "out_of_memory" or "model_error", if the call raised
    retries: int = 0
    preemptions: int = 0
    kv_usage: float | None = None
    drafted: int = 0
    accepted: int = 0  # of the drafted tokens


class Observer:
    """Override what you need. Calls come in bulk, from several threads, and must return quickly."""

    def claimed(self, requests: Sequence[Request]) -> None:
        pass

    def started(self, requests: Sequence[Request]) -> None:
        """Their first model call has begun."""

    def called(self, call: Call) -> None:
        pass

    def settled(self, outcomes: Sequence[tuple[Request, Verdict]]) -> None:
        """They have left the worker: in a final state, set aside or handed back ("queued"), or "lost"."""

    def close(self) -> None:
        """Send whatever is buffered."""


class Observers(Observer):
    """Tells several observers. If one raises, that is logged once, and the work and the others go on."""

    def __init__(self, *observers: Observer) -> None:
        self._observers = observers
        self._reported: set[tuple[Observer, str]] = set()

    def claimed(self, requests: Sequence[Request]) -> None:
        self._tell("claimed", requests)

    def started(self, requests: Sequence[Request]) -> None:
        self._tell("started", requests)

    def called(self, call: Call) -> None:
        self._tell("called", call)

    def settled(self, outcomes: Sequence[tuple[Request, Verdict]]) -> None:
        self._tell("settled", outcomes)

    def close(self) -> None:
        self._tell("close")

    def _tell(self, hook: str, *news: object) -> None:
        for observer in self._observers:
            try:
                getattr(observer, hook)(*news)
            except Exception as error:
                if (observer, hook) not in self._reported:
                    self._reported.add((observer, hook))
                    name = f"{type(observer).__name__}.{hook}"
                    log.error("%s raised %s; its reports may have gaps", name, without_text(error))
