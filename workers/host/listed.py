"""A model that a worker lists, through its loads, unloads and failures."""

import logging
import math
import threading
import time
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from busload.errors import BusloadError, ModelLoadError
from busload.settings import ModelSettings, WorkerSettings
from busload.store import keys
from busload.store.workers import State
from busload.workers.engines.failures import TOO_LARGE, EngineBroken, is_fatal
from busload.workers.engines.protocol import Engine, EngineInfo, EngineOptions
from busload.workers.monitoring.models import ModelMonitors
from busload.workers.runtime.device import Device
from busload.workers.runtime.drain import Drain
from busload.workers.runtime.lifecycle.engine_loader import EngineLoader, engine_options, make_runner
from busload.workers.runtime.lifecycle.registration import Registration
from busload.workers.runtime.lifecycle.threads import Threads, log_crash
from busload.workers.runtime.loaded import LoadedModel
from busload.workers.runtime.observer import Observer, Observers

log = logging.getLogger(__name__)

# A failed model is tried again after this long, and twice as long each time, until it has run that long.
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 2.0, 600.0


@dataclass(frozen=True)
class Surroundings:
    """The rest of the worker."""

    settings: WorkerSettings
    drain: Drain
    device: Device
    threads: Threads
    observer: Observer
    changed: threading.Event = field(default_factory=threading.Event)  # it wakes the Host


class ListedModel:
    """The Host says when to load and unload it. Each load has a thread, which also runs and closes it."""

    def __init__(
        self, settings: ModelSettings, loader: EngineLoader, registration: Registration, around: Surroundings
    ) -> None:
        self.settings, self.loader, self.registration = settings, loader, registration
        self.queue = registration.models[""].queue
        self.options = engine_options(around.settings, settings)
        self.monitors = ModelMonitors(registration.models[""])
        self.keep = settings.keep_loaded
        self.weights: int | None = None  # an estimate, once its files are here
        self.loaded: LoadedModel | None = None
        self.info: EngineInfo | None = None  # of its last load
        self.since = time.monotonic()  # when it last began or ceased to load or to run
        self.failure: str | None = None
        self.has_no_room = False  # beside the models that are kept loaded
        self.load_error: BusloadError | None = None  # if that is how it failed
        self.retry_at = 0.0
        self.is_dismissed = False  # it was unloaded by order, so only a request brings it back
        self.is_retired = False  # it is no longer listed, or not with these settings
        self.woken_at = math.inf  # when a producer began to wait for its first load
        self._around = around
        self._is_weighed = False
        self._thread = f"engine {self.queue}"
        self._is_active = False  # its thread runs
        self._retry_seconds = _FIRST_RETRY_SECONDS

    @property
    def is_resident(self) -> bool:
        """It takes no memory, so it is always loaded."""
        return self.loader.weigh is None

    @property
    def names(self) -> list[str]:
        """The queues of its name and of its adapters'."""
        return [model.queue for model in self.registration.models.values()]

    @property
    def queues(self) -> list[str]:
        """Those, and their versions'."""
        known = (model for model in self.registration.models.values() if model.fingerprint)
        return [*self.names, *(keys.version_queue(model.queue, model.fingerprint or "") for model in known)]

    @property
    def is_coming(self) -> bool:
        return not self.failure and (self.phase == "loading" or self.weights is None)

    @property
    def trouble(self) -> str | None:
        return self.failure or (loaded.outage if (loaded := self.loaded) else None)

    @property
    def phase(self) -> Literal["unloaded", "loading", "loaded", "unloading"]:
        if loaded := self.loaded:
            return "unloading" if loaded.is_leaving else "loaded"
        return "loading" if self._is_active else "unloaded"

    @property
    def state(self) -> State:
        """As an operator sees it. One that waits for its backend, or for its files, is still loading."""
        if self.is_retired:
            return "stopping"
        if self.phase == "loaded":
            return "loading" if self.trouble else "ready"
        return "failed" if self.failure else "loading" if self.is_coming else "unloaded"

    def describe(self) -> dict[str, dict[str, Any]]:
        """For the heartbeat, by queue."""
        info, monitors = self.info, self.monitors
        common = {
            "state": self.state,
            "engine": self.trouble or (info.current_description() if info else ""),
            "failed_audits": monitors.audits()["failed"],
            "keep_loaded": self.keep,
            "resident": self.is_resident,
            "loads": monitors.loads,
            "load_seconds": monitors.load_seconds,
            "no_room": self.has_no_room,
        }
        return {
            model.queue: common
            | {
                "fingerprint": model.fingerprint,
                "memory_bytes": info.memory_bytes if info and not model.base else 0,
            }
            for model in self.registration.models.values()
        }

    def may_load(self, now: float) -> bool:
        return now >= self.retry_at and not self.is_retired

    def size(self, granted: int) -> int:
        """What it holds, or would with that grant."""
        is_measured = self.info and (
            self.phase != "unloaded" or self.options.memory_bytes == (granted or None)
        )
        return self.info.memory_bytes if self.info and is_measured else granted

    def follow(self, settings: ModelSettings | None) -> None:
        """Its settings as they are now listed. Any change but that of `keep_loaded` retires it."""
        if settings and settings == self.settings.model_copy(
            update={"keep_loaded": not self.settings.keep_loaded}
        ):
            self.settings, self.keep = settings, settings.keep_loaded
        if self.is_retired or settings != self.settings:
            self.is_retired = True
            self.unload()

    def note_room(self, has_room: bool) -> None:
        if not (has_room or self.has_no_room):
            log.warning("%s does not fit beside the models that are kept loaded", self.loader.name)
        self.has_no_room = not has_room

    def weigh_once(self) -> None:
        if not self._is_weighed:
            self._is_weighed = True
            self._around.threads.start(f"weigh {self.queue}", self._weigh)

    def load(self, memory_bytes: int, *, reload_cache_bytes: int) -> None:
        self._is_active, self.is_dismissed, self.since = True, False, time.monotonic()
        self.options = replace(
            self.options, memory_bytes=memory_bytes or None, reload_cache_bytes=reload_cache_bytes
        )
        self._around.threads.start(self._thread, self._live)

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
        self._fail(error.message)
        self.monitors.loads += 1

    def _weigh(self) -> None:
        """This may download the model."""
        self.weights = self.loader.weigh(self._options()) if self.loader.weigh else 0
        self._around.changed.set()

    def _live(self) -> None:
        try:
            if (self.registration.is_reserved or self.reserve()) and (engine := self._load()):
                self._serve(engine)
        finally:
            self._is_active, self.loaded, self.since = False, None, time.monotonic()
            self._around.changed.set()

    def _load(self) -> Engine | None:
        log.info("loading %s", self.settings.source)
        began = time.monotonic()
        try:
            with nullcontext() if self.is_resident else self._around.drain.quarantine.loading():
                engine = self.loader.load(self._options())
        except BaseException as error:  # a task's setup may call `sys.exit`
            self._note_failed_load(error)
            return None
        self.info, self.failure, self.load_error = engine.info, None, None
        self.monitors.loads += 1
        self.registration.note_loaded(engine.info)
        self.monitors.note_loaded(self.registration.models, engine.info, time.monotonic() - began)
        return engine

    def _options(self) -> EngineOptions:
        """Neither a reload nor a restart may take whatever the hub's `main` has become."""
        if self.info and self.info.revision:
            return replace(self.options, revision=self.info.revision)
        if not self.options.revision and (commit := self.registration.pinned_commit()):
            return replace(self.options, revision=commit)
        return self.options

    def _note_failed_load(self, error: BaseException) -> None:
        if not isinstance(error, BusloadError):
            error = ModelLoadError(f"cannot load {self.settings.source}: {type(error).__name__}: {error}")
        if TOO_LARGE in error.message and self._around.drain.models:
            # The estimate was too low. Its requests wait, and it is given more room next time.
            self.weights, self.info = 2 * max(self.weights or 0, self.options.memory_bytes or 0, 1), None
            self._fail(error.message)
            self.monitors.loads += 1
        else:
            self.refuse(error.with_traceback(None))

    def _serve(self, engine: Engine) -> None:
        around = self._around
        observer = Observers(*self.monitors.observers, around.observer)
        runner = partial(
            make_runner, engine, self.loader, self.settings, observer, around.drain.shared.wake.set
        )
        device = around.device if self.loader.budget else Device(0)  # a task or a server may only be waiting
        loaded = LoadedModel(self.registration.models, engine, runner, device, observer, around.drain.shared)
        around.drain.add(loaded)
        self.loaded, self.since = loaded, time.monotonic()
        around.changed.set()
        names = ", ".join(model.name for model in loaded.models.values())
        log.info("%s is ready: %s (%s)", around.drain.shared.lease.name, names, engine.info.description)
        helpers = [f"{self._thread} {number}" for number in range(1, engine.info.concurrency)]
        for name in helpers:
            around.threads.start(name, self._work, loaded)
        self._work(loaded)
        for name in helpers:
            around.threads.join(name, None)
        loaded.released.wait()
        engine.close()
        self.monitors.is_loaded = False
        log.info("%s is unloaded", names)

    def _work(self, loaded: LoadedModel) -> None:
        name = self.loader.name
        try:
            loaded.runner.work()
        except EngineBroken as error:
            self._break_down(loaded, str(error), blame=False)
        except BaseException as error:
            log_crash(error, self._thread)
            if is_fatal(error):  # the device is lost, and so is every model on it
                self._around.threads.fail(f"the device failed under {name}", culprit=self.queue)
            self._break_down(loaded, f"the engine of {name} raised {type(error).__name__}", blame=True)
        finally:
            loaded.seat.device.forget(loaded.seat.name)

    def _break_down(self, loaded: LoadedModel, why: str, *, blame: bool) -> None:
        if time.monotonic() - self.since > self._retry_seconds:
            self._retry_seconds = _FIRST_RETRY_SECONDS
        self._fail(why)
        loaded.break_down(blame=blame)

    def _fail(self, why: str) -> None:
        self.retry_at = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY_SECONDS)
        self.failure = why
        log.error("%s", why)
        self._around.changed.set()
