"""What a worker is to serve: its flags' models, and its models file's as that changes."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from busload.errors import BusloadError, ConfigurationError
from busload.settings import ModelSettings, WorkerSettings
from busload.wire.models import name_of_queue, queue_name
from busload.workers.runtime.lifecycle.engine_loader import EngineLoader

log = logging.getLogger(__name__)

FindLoader = Callable[[ModelSettings], EngineLoader]

_POLL_SECONDS = 0.25


class Wanted(NamedTuple):
    settings: ModelSettings
    loader: EngineLoader

    @property
    def name_queues(self) -> list[str]:
        """Its own, then its adapters'."""
        names = self.loader.name, *self.settings.adapter
        return [queue_name(self.settings.kind.name, name) for name in names]


class Listing:
    def __init__(self, settings: WorkerSettings, find_loader: FindLoader) -> None:
        """Raises `BusloadError`."""
        self._settings, self._find_loader = settings, find_loader
        self._taken = self._seen = self._content()
        self._next_poll = 0.0
        self.wanted = self._read()
        self.error: str | None = None  # why the file, as it is now, was refused

    def follow(self, now: float) -> bool:
        """Whether `wanted` has changed. A file must read the same twice, or it may be half saved."""
        if not self._settings.models or now < self._next_poll:
            return False
        self._next_poll = now + _POLL_SECONDS
        before, self._seen = self._seen, self._content()
        if self._seen != before or self._seen == self._taken:
            return False
        self._taken = self._seen
        try:
            self.wanted, self.error = self._read(), None
        except BusloadError as error:
            self.error = error.message
            log.error("%s; the worker goes on with the models that it had", error.message)
            return False
        log.info("%s has changed", self._settings.models)
        return True

    def _content(self) -> bytes | None:
        with suppress(OSError):
            return self._settings.models.expanduser().read_bytes() if self._settings.models else None
        return None

    def _read(self) -> dict[str, Wanted]:
        """By queue."""
        wanted = [Wanted(model, self._find_loader(model)) for model in self._settings.served()]
        [(queue, uses)] = Counter(queue for each in wanted for queue in each.name_queues).most_common(1)
        if uses > 1:
            raise ConfigurationError(f"two tasks are named {name_of_queue(queue)!r}; give one another name")
        return {each.name_queues[0]: each for each in wanted}
