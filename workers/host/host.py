"""Keeps a worker's models loaded as its listing, its operator and the backlog ask."""

import gc
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from busload.batching.placement import Candidate, Placement, Room, Waiting
from busload.errors import BusloadError
from busload.store import keys
from busload.store.claims import Notice
from busload.store.leases import Lease
from busload.workers.host.budget import Budget
from busload.workers.host.demand import Demand
from busload.workers.host.listed import ListedModel, Surroundings
from busload.workers.host.listing import Listing
from busload.workers.runtime.lifecycle.registration import Registration

log = logging.getLogger(__name__)

# Stock Celery sends no notice, so the backlog is polled too, for as long as some model is not loaded.
_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.05, 0.25
_LEAST_PAUSE_SECONDS = 0.01


class Host:
    """`run` has a thread of its own. Others only read, and give notices."""

    def __init__(
        self, listing: Listing, placement: Callable[[Room], Placement], lease: Lease, around: Surroundings
    ) -> None:
        self.models: list[ListedModel] = []
        self.queues: frozenset[str] = frozenset()  # to listen to; a new object when they change
        self._listing, self._lease, self._around = listing, lease, around
        self._budget = Budget(around.settings)
        self._make_placement, self._placement = placement, placement(self._budget.room)
        self._demand = Demand(lease)
        self._orders = deque[str]()
        self._unloaded_queues: set[str] = set()
        self._next_load: ListedModel | None = None  # once those that make room for it have gone
        self._has_started = self._is_stopping = False

    def register(self) -> None:
        """Take the names of the listed models, in order. A changed one waits for its old self to go."""
        wanted = self._listing.wanted
        for model in self.models:
            model.follow(wanted[model.queue].settings if model.queue in wanted else None)
        models = {
            each.queue: each for each in self.models if not (each.is_retired and each.phase == "unloaded")
        }
        taken = {queue for model in models.values() for queue in model.names}
        for queue, new in wanted.items():
            if taken.isdisjoint(new.queues):
                registration = Registration(new.settings, new.loader.name, self._lease)
                models[queue] = ListedModel(new.settings, new.loader, registration, self._around)
                models[queue].reserve()
        self.models = list(models.values())

    def run(self) -> None:
        self._import_engines()
        while not self._is_stopping:
            self._around.changed.clear()
            now = time.monotonic()
            if self._listing.follow(now) or any(model.is_retired for model in self.models):
                self.register()
            while self._orders:
                self._obey(self._orders.popleft(), now)
            self._take_in_new_models()
            self._update_queues()
            self._place(now)
            time.sleep(_LEAST_PAUSE_SECONDS)
            self._around.changed.wait(_POLL_SECONDS if self._unloaded_queues else _IDLE_POLL_SECONDS)

    def notice(self, notice: Notice) -> None:
        if notice.topic == "order":
            self._orders.append(notice.text)
        if notice.topic == "order" or notice.queue in self._unloaded_queues:
            self._around.changed.set()

    def stop(self) -> None:
        self._is_stopping = True
        self._around.changed.set()

    def unready(self) -> str | None:
        """It is ready once its first loads have filled the room, and for as long as a model can be served."""
        if not self._has_started:
            return "loading"
        troubles = [model.trouble for model in self.models]
        return troubles[0] if all(troubles) else None

    def describe(self) -> dict[str, Any]:
        memory = self._budget.room.memory
        return {
            "model_memory": None if memory == math.inf else memory,
            "models_file_error": self._listing.error,
        }

    def _import_engines(self) -> None:
        for model in self.models:
            with suppress(Exception):  # its load will say what is wrong
                model.loader.imports()
        gc.freeze()  # or each full collection walks the whole of torch
        gc.set_threshold(20_000)  # a batch's objects are then mostly gone before a collection sees them

    def _take_in_new_models(self) -> None:
        if self._budget.measure(self.models):
            self._placement = self._make_placement(self._budget.room)
        for model in self.models:
            model.weigh_once()

    def _update_queues(self) -> None:
        queues = frozenset(queue for model in self.models for queue in model.queues)
        self._unloaded_queues = {queue for model in self.models if not model.loaded for queue in model.queues}
        if queues != self.queues:
            self.queues = queues
            with suppress(BusloadError):  # any notice makes the listener look at them again
                self._lease.connection.call("PUBLISH", keys.ORDERS + self._lease.owner, "")

    def _obey(self, order: str, now: float) -> None:
        verb, _, queue = order.partition(" ")
        for model in (model for model in self.models if queue in model.names):
            if verb == "load":
                model.keep, model.is_dismissed, model.retry_at = True, False, 0.0
            elif verb == "unload" and not model.is_resident:
                model.keep, model.is_dismissed = False, True
            elif verb == "wake":
                model.woken_at = min(model.woken_at, now)

    def _place(self, now: float) -> None:
        usable = [model for model in self.models if model.phase != "unloaded" or model.may_load(now)]
        for model in usable:
            if model.is_resident and model.phase == "unloaded":
                model.load(0, reload_cache_bytes=0)
            elif model.is_dismissed and model.phase == "loaded":  # the order may have come while it loaded
                model.unload()
        sizes = self._budget.sizes(usable, now)
        if self._next_load not in sizes:
            self._next_load = None
        if not self._next_load:
            self._next_load = self._make_room(sizes, now)
        if self._next_load and all(model.phase in ("loaded", "unloaded") for model in sizes):
            self._load(self._next_load, sizes)
            self._next_load = None

    def _make_room(self, sizes: Mapping[ListedModel, int], now: float) -> ListedModel | None:
        """Unload what the policy says, and return the model to load then."""
        has_a_choice = any(model.phase == "unloaded" for model in sizes)
        self._demand.read([model.registration for model in sizes if has_a_choice], now)
        candidates = {model: self._candidate(model, size, now) for model, size in sizes.items()}
        kept = [each for each in candidates.values() if each.keep and each.state == "loaded"]
        for model, each in candidates.items():
            model.note_room(each.state != "unloaded" or self._budget.room.holds([*kept, each]))

        move = self._placement.next_move(list(candidates.values()), now)
        by_queue = {model.queue: model for model in sizes}
        for queue in move.unload:
            by_queue[queue].unload()
        is_filling = (move.load and not move.unload) or any(each.is_coming for each in self.models)
        self._has_started |= not is_filling
        return by_queue[move.load] if move.load else None

    def _load(self, model: ListedModel, sizes: Mapping[ListedModel, int]) -> None:
        if refusal := self._budget.refusal(model):
            model.refuse(refusal)
            return
        settings = self._around.settings
        may_swap = settings.idle_unload or sum(not each.is_resident for each in self.models) > 1
        model.load(sizes[model], reload_cache_bytes=settings.reload_cache_bytes if may_swap else 0)

    def _candidate(self, model: ListedModel, size: int, now: float) -> Candidate:
        waiting, monitors = self._demand.waiting(model.registration), model.monitors
        if model.woken_at < now and not model.info:
            waiting.setdefault(0, Waiting(1, now - model.woken_at))
        replicas, rank = self._demand.replicas_and_rank(model.registration)
        lanes = (
            [request.claim.lane for request in list(loaded.held.values())] if (loaded := model.loaded) else []
        )
        return Candidate(
            name=model.queue,
            state=model.phase,
            size=model.size(size),
            keep=model.keep,
            load_seconds=monitors.load_seconds,
            tokens_per_second=monitors.tokens_per_second,
            waiting=waiting,
            in_hand=len(lanes),
            since=model.since,
            last_used=now if lanes else monitors.last_used,
            replicas=replicas,
            rank=rank,
            lane=min(lanes, default=monitors.last_lane),
            dismissed=model.is_dismissed,
        )
