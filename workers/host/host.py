"""Keeps a worker's models loaded as its listing, its operator and the backlog ask."""

import gc
import math
import time
from collections import deque
from contextlib import suppress
from typing import Any

from busload.errors import BusloadError
from busload.settings import WorkerSettings
from busload.store import keys, load_attempts
from busload.store.claims import Notice
from busload.store.leases import Lease
from busload.workers.host.listed import ListedModel
from busload.workers.host.listing import Listing
from busload.workers.host.model_threads import ModelThreads
from busload.workers.host.placer import Placer, Policy
from busload.workers.runtime.lifecycle.engine_loader import engine_options
from busload.workers.runtime.lifecycle.registration import Registration

# Stock Celery sends no notice, so the backlog is polled too, for as long as some model is not loaded.
_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.05, 0.25
_LEAST_PAUSE_SECONDS = 0.01


class Host:
    """`run` has a thread of its own. Others only read, and give notices."""

    def __init__(
        self, settings: WorkerSettings, listing: Listing, policy: Policy, lease: Lease, threads: ModelThreads
    ) -> None:
        self.models: list[ListedModel] = []
        self.queues: frozenset[str] = frozenset()  # to listen to; a new object when they change
        self._settings, self._listing, self._lease, self._threads = settings, listing, lease, threads
        self._placer = Placer(settings, policy, lease, threads)
        self._unweighed: list[ListedModel] = []
        self._orders = deque[str]()
        self._unloaded_queues: set[str] = set()
        self._has_served = self._is_stopping = False

    def register(self) -> None:
        """Take the names of the listed models, in order. A changed one waits for its old self to go."""
        wanted = self._listing.wanted
        for model in self.models:
            model.follow(wanted[model.queue].settings if model.queue in wanted else None)
        models = [model for model in self.models if not _is_gone(model)]
        taken = {queue for model in models for queue in model.name_queues}
        for settings, loader in (each for each in wanted.values() if taken.isdisjoint(each.name_queues)):
            registration = Registration(settings, loader.name, self._lease)
            model = ListedModel(settings, loader, engine_options(self._settings, settings), registration)
            model.reserve()
            models.append(model)
            self._unweighed.append(model)
        self.models = models

    def run(self) -> None:
        gc.disable()  # it would take a fifth of the imports' time, and find little
        for model in self.models:
            with suppress(Exception):  # its load will say what is wrong
                model.loader.imports()
        _quieten_the_collector()
        while not self._is_stopping:
            self._threads.changed.clear()
            now = time.monotonic()
            if self._listing.follow(now) or any(model.is_retired for model in self.models):
                self.register()
            while self._unweighed:
                self._threads.weigh(self._unweighed.pop(0))
            while self._orders:
                self._obey(self._orders.popleft(), now)
            for model in self.models:
                if model.is_retired or model.is_dismissed:
                    model.unload()
                elif model.is_resident and model.may_load(now):
                    self._threads.load(model)
            self._placer.place(self.models, now)
            self._update_queues()
            time.sleep(_LEAST_PAUSE_SECONDS)
            self._threads.changed.wait(_POLL_SECONDS if self._unloaded_queues else _IDLE_POLL_SECONDS)

    def notice(self, notice: Notice) -> None:
        if notice.topic == "order":
            self._orders.append(notice.text)
        if notice.topic == "order" or notice.queue in self._unloaded_queues:
            self._threads.changed.set()

    def stop(self) -> None:
        self._is_stopping = True
        self._threads.changed.set()
        for model in self.models:
            if model.phase == "loading":  # which is then no death
                load_attempts.forget(self._lease, model.queue)

    def unready(self) -> str | None:
        """It is ready once its first loads have filled the room, and for as long as a model can be served."""
        if not self._placer.has_filled_the_room:
            return "loading"
        troubles = [model.trouble for model in self.models]
        return troubles[0] if all(troubles) else None

    def is_hopeless(self) -> bool:
        """Every model has failed. A worker that has served from a file stays, since that can be mended."""
        self._has_served |= any(model.info for model in self.models)
        can_be_mended = self._has_served and self._settings.models
        return not can_be_mended and all(model.failure for model in self.models)

    def describe(self) -> dict[str, Any]:
        memory = self._placer.budget.room.memory
        return {
            "model_memory": None if memory == math.inf else memory,
            "models_file_error": self._listing.error,
        }

    def _update_queues(self) -> None:
        queues = frozenset(queue for model in self.models for queue in model.queues)
        self._unloaded_queues = {queue for model in self.models if not model.loaded for queue in model.queues}
        if queues != self.queues:
            self.queues = queues
            with suppress(BusloadError):  # any notice makes the listener look at them again
                self._lease.connection.call("PUBLISH", keys.ORDERS + self._lease.owner, "")

    def _obey(self, order: str, now: float) -> None:
        verb, _, queue = order.partition(" ")
        for model in (model for model in self.models if queue in model.name_queues):
            if verb == "load":
                model.keep, model.is_dismissed, model.retry_at = True, False, 0.0
                load_attempts.forget(self._lease, model.queue)
            elif verb == "unload" and not model.is_resident:
                model.keep, model.is_dismissed = False, True
            elif verb == "wake" and not (model.info or model.has_thread or model.failure):
                model.wanted_since = min(model.wanted_since, now)


def _quieten_the_collector() -> None:
    """Before any model has loaded, since what is frozen is never collected."""
    gc.freeze()  # or each full collection walks the whole of torch
    gc.set_threshold(20_000)  # a batch's objects are then mostly gone before a collection sees them
    gc.enable()


def _is_gone(model: ListedModel) -> bool:
    """A remote model's load may wait for ever for its backend, and has nothing to give up."""
    return model.is_retired and (not model.has_thread or (model.is_resident and not model.info))
