"""What a worker knows of a model that it lists, through its loads, unloads and failures."""

import logging
import math
import time
from dataclasses import replace
from typing import Any, Literal

from busload.errors import BusloadError
from busload.settings import ModelSettings
from busload.store import keys
from busload.store.workers import State
from busload.workers.engines.protocol import EngineInfo, EngineOptions
from busload.workers.monitoring.models import ModelMonitors
from busload.workers.runtime.lifecycle.engine_loader import EngineLoader
from busload.workers.runtime.lifecycle.registration import Registration
from busload.workers.runtime.loaded import LoadedModel

log = logging.getLogger(__name__)

# A failed model is tried again after this long, and twice as long each time, until it has run that long.
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 2.0, 600.0
_SLOW_MOVE_SECONDS = 30.0


class ListedModel:
    def __init__(
        self,
        settings: ModelSettings,
        loader: EngineLoader,
        options: EngineOptions,
        registration: Registration,
    ) -> None:
        self.settings, self.loader, self.registration = settings, loader, registration
        self.queue = registration.models[""].queue
        self.monitors = ModelMonitors(registration.models[""])
        self._options = options

        # The Host's.
        self.keep = settings.keep_loaded
        self.is_dismissed = False  # it was unloaded by order, so only a request brings it back
        self.is_retired = False  # it is no longer listed, or not with these settings
        self.has_no_room = False  # beside the models that are kept loaded
        self.wanted_since = math.inf  # though no request waits: for its fingerprint, or to try it again
        self.granted = 0  # bytes, at its last load

        # Its own thread's.
        self.weights: int | None = None  # an estimate, once its files are here
        self.least_bytes = 0  # more than the estimate, once a load has run out of memory
        self.has_thread = False
        self.loaded: LoadedModel | None = None
        self.info: EngineInfo | None = None  # of its last load
        self.since = time.monotonic()  # when it last began or ceased to load or to run
        self.failure: str | None = None
        self.load_error: BusloadError | None = None  # if that is how it failed
        self.retry_at = 0.0
        self._retry_seconds = _FIRST_RETRY_SECONDS

    @property
    def is_resident(self) -> bool:
        """It takes no memory, so it is always loaded."""
        return self.loader.weigh is None

    @property
    def fixed_cache(self) -> int:
        """The bytes of its KV cache, if they are stated."""
        return (self.settings.kv_cache_bytes or 0) if self.settings.kind.streams else 0

    @property
    def name_queues(self) -> list[str]:
        """Its own, then its adapters'."""
        return [model.queue for model in self.registration.models.values()]

    @property
    def queues(self) -> list[str]:
        """Those, and their versions'."""
        known = (model for model in self.registration.models.values() if model.fingerprint)
        return [
            *self.name_queues,
            *(keys.version_queue(model.queue, model.fingerprint or "") for model in known),
        ]

    @property
    def options(self) -> EngineOptions:
        """Neither a reload nor a restart may take whatever the hub's `main` has become."""
        loaded_commit = self.info.revision if self.info else None
        revision = loaded_commit or self._options.revision or self.registration.pinned_commit()
        return replace(self._options, revision=revision, memory_bytes=self.granted or None)

    @property
    def phase(self) -> Literal["unloaded", "loading", "loaded", "unloading"]:
        if loaded := self.loaded:
            return "unloading" if loaded.is_leaving else "loaded"
        return "loading" if self.has_thread else "unloaded"

    @property
    def state(self) -> State:
        """As an operator sees it. One that waits for its backend, or for its files, is still loading."""
        phase = self.phase
        if self.is_retired:
            return "stopping"
        if self.failure:
            return "failed"
        if phase == "loading" or self.outage or self.weights is None:
            return "loading"
        return "ready" if phase == "loaded" else "unloaded"

    @property
    def outage(self) -> str | None:
        return loaded.outage if (loaded := self.loaded) else None

    @property
    def trouble(self) -> str | None:
        """Why it cannot answer, unless it only has to be given room."""
        return self.failure or self.outage or ("loading" if self.is_resident and not self.loaded else None)

    def describe(self) -> dict[str, dict[str, Any]]:
        """For the heartbeat, by queue."""
        info, standings = self.info, {}
        common = {
            "state": self.state,
            "engine": self.failure or self.outage or (info.current_description() if info else ""),
            "failed_audits": self.monitors.audits()["failed"],
            "keep_loaded": self.keep,
            "resident": self.is_resident,
            "loads": self.monitors.loads,
            "load_seconds": self.monitors.load_seconds,
            "no_room": self.has_no_room,
        }
        for model in self.registration.models.values():
            memory = info.memory_bytes if info and not model.base else 0
            standings[model.queue] = common | {"fingerprint": model.fingerprint, "memory_bytes": memory}
        return standings

    def may_load(self, now: float) -> bool:
        return self.phase == "unloaded" and now >= self.retry_at and not self.is_retired

    def size(self, grant: int) -> int:
        """What it holds, or would with that grant."""
        info, is_as_before = self.info, self.loaded or grant == self.granted
        return max(info.memory_bytes if info and is_as_before else grant, self.least_bytes)

    def is_slow_to_move(self, now: float) -> bool:
        """Whether its load or unload has taken so long that the others should wait for it no more."""
        began = loaded.leaving_since if (loaded := self.loaded) else self.since
        return self.has_thread and began is not None and now - began > _SLOW_MOVE_SECONDS

    def follow(self, listed: ModelSettings | None) -> None:
        """Its settings as they are now listed. Any change but that of `keep_loaded` retires it."""
        if listed == self.settings.model_copy(update={"keep_loaded": not self.settings.keep_loaded}):
            self.settings, self.keep = listed, listed.keep_loaded
        self.is_retired |= listed != self.settings

    def unload(self) -> None:
        if loaded := self.loaded:
            loaded.leave()

    def reserve(self) -> bool:
        """Take its names, or fail."""
        try:
            self.registration.reserve()
        except BusloadError as error:
            self.refuse(error)
        return self.registration.is_reserved

    def refuse(self, error: BusloadError) -> None:
        """It cannot be loaded. If it never has been, by any worker, the requests that wait for it fail."""
        self.registration.take_back(error)
        self.load_error = error
        self.fail(error.message)

    def fail(self, why: str) -> None:
        now = time.monotonic()
        if not self.loaded:
            self.monitors.loads += 1
        elif now - self.since > self._retry_seconds:
            self._retry_seconds = _FIRST_RETRY_SECONDS
        self.retry_at = self.wanted_since = now + self._retry_seconds
        self.failure = why
        self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY_SECONDS)
        log.error("%s", why)
