"""The thread that loads a model, runs it and closes it. What goes wrong there is that model's alone."""

import logging
import math
import threading
import time
from dataclasses import replace
from functools import partial

from busload.errors import BusloadError, ModelLoadError
from busload.store import load_attempts
from busload.workers.engines.failures import TOO_LARGE, EngineBroken, is_fatal, is_out_of_memory
from busload.workers.engines.memory import release_memory
from busload.workers.engines.protocol import Engine, EngineOptions
from busload.workers.host.listed import ListedModel
from busload.workers.runtime.device import Device
from busload.workers.runtime.drain import Drain
from busload.workers.runtime.lifecycle.engine_loader import make_runner
from busload.workers.runtime.lifecycle.threads import Threads, log_crash
from busload.workers.runtime.loaded import LoadedModel
from busload.workers.runtime.observer import Observer, Observers
from busload.workers.runtime.request import detached

log = logging.getLogger(__name__)

_LEAST_GUESS_BYTES = 2**29  # for a task, which has no estimate


class ModelThreads:
    def __init__(self, threads: Threads, drain: Drain, device: Device, observer: Observer) -> None:
        self.changed = threading.Event()  # some model has been weighed, loaded or unloaded
        self._threads, self._drain, self._device, self._observer = threads, drain, device, observer

    def weigh(self, model: ListedModel) -> None:
        """This may download the model, which must not keep another from loading."""

        def weigh() -> None:
            model.weights = model.loader.weigh(model.options) if model.loader.weigh else 0
            self.changed.set()

        self._threads.start(f"weigh {model.queue}", weigh)

    def load(self, model: ListedModel, grant: int = 0, reload_cache_bytes: int = 0) -> None:
        model.granted, model.since, model.wanted_since = grant, time.monotonic(), math.inf
        model.has_thread, model.is_dismissed = True, False
        options = replace(model.options, reload_cache_bytes=reload_cache_bytes)
        self._threads.start(f"engine {model.queue}", self._run, model, options)

    def _run(self, model: ListedModel, options: EngineOptions) -> None:
        if (model.registration.is_reserved or model.reserve()) and (engine := self._load(model, options)):
            model.info, model.least_bytes = engine.info, 0
            if not model.is_retired:
                self._serve(model, engine)
            _close(model, engine)
        elif not model.is_resident:
            release_memory()
        model.has_thread, model.loaded, model.since = False, None, time.monotonic()
        self.changed.set()

    def _load(self, model: ListedModel, options: EngineOptions) -> Engine | None:
        log.info("loading %s", options.model)
        if options.revision and not (model.info or model.settings.revision):
            log.info(
                "its name is pinned to the commit %s; `--revision main` loads the newest", options.revision
            )
        try:
            if model.is_resident:
                return model.loader.load(options)
            # This can kill the process, as by running out of memory.
            lease = model.registration.lease
            with self._drain.quarantine.loading(), load_attempts.attempt(lease, model.queue):
                model.since = time.monotonic()
                return model.loader.load(options)
        except BusloadError as error:
            error.__cause__ = None  # whose traceback holds the weights
            failure = detached(error)
        except BaseException as error:  # a task's setup may call `sys.exit`
            cause = TOO_LARGE if is_out_of_memory(error) else f"{type(error).__name__}: {error}"
            failure = ModelLoadError(f"cannot load {options.model}: {cause}")
        if TOO_LARGE in failure.message and self._drain.models:
            # The estimate was too low. Its requests wait, and more models make way next time.
            model.least_bytes = 2 * max(model.size(model.granted), _LEAST_GUESS_BYTES)
            model.fail(failure.message)
        else:
            model.refuse(failure)
        return None

    def _serve(self, model: ListedModel, engine: Engine) -> None:
        info, shared = engine.info, self._drain.shared
        model.failure = model.load_error = None
        model.registration.note_loaded(info)
        versions = model.registration.models
        model.monitors.note_loaded(versions, info, time.monotonic() - model.since)
        observer = Observers(*model.monitors.observers, self._observer)
        runner = partial(make_runner, engine, model.loader, model.settings, observer, shared.wake.set)
        # A task or a server may only be waiting, so it takes no turns.
        device = self._device if model.loader.runs_on_the_device else Device(0)
        loaded = LoadedModel(versions, engine, runner, device, observer, shared)
        model.loaded, model.since = loaded, time.monotonic()
        self._drain.add(loaded)
        self.changed.set()
        names = ", ".join(version.name for version in versions.values())
        log.info("%s is ready: %s (%s)", shared.lease.name, names, info.description)

        helpers = [f"engine {model.queue} {number}" for number in range(1, info.concurrency)]
        for name in helpers:
            self._threads.start(name, self._work, model, loaded)
        self._work(model, loaded)
        for name in helpers:
            self._threads.join(name, None)
        loaded.released.wait()
        log.info("unloading %s", names)

    def _work(self, model: ListedModel, loaded: LoadedModel) -> None:
        name = model.loader.name
        try:
            loaded.runner.work()
        except EngineBroken as error:
            model.fail(str(error))
            loaded.break_down(blame=False)
        except BaseException as error:
            log_crash(error, threading.current_thread().name)
            if is_fatal(error):  # and every other model is lost with it
                self._threads.fail(f"the device failed under {name}", culprit=model.queue)
            model.fail(f"the engine of {name} raised {type(error).__name__}")
            loaded.break_down(blame=True)
        finally:
            loaded.seat.device.forget(model.queue)


def _close(model: ListedModel, engine: Engine) -> None:
    model.monitors.is_loaded = False
    try:
        engine.close()
    except Exception as error:  # as a task's teardown may
        log_crash(error, threading.current_thread().name)
