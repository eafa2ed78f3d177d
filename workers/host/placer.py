"""Shows the policy the models as they stand, and makes its moves."""

import logging
from collections.abc import Callable, Mapping, Sequence

from busload.batching.placement import Candidate, Placement, Room, Waiting
from busload.errors import ModelLoadError
from busload.settings import WorkerSettings
from busload.store import load_attempts
from busload.store.leases import Lease
from busload.wire.lanes import LANES
from busload.workers.host.budget import Budget
from busload.workers.host.demand import Demand
from busload.workers.host.listed import ListedModel
from busload.workers.host.model_threads import ModelThreads

log = logging.getLogger(__name__)

Policy = Callable[[Room], Placement]

_DEATHS_OF_A_DEADLY_LOAD = 3


class Placer:
    def __init__(self, settings: WorkerSettings, policy: Policy, lease: Lease, threads: ModelThreads) -> None:
        self.budget = Budget(settings)
        self.has_filled_the_room = False  # once, with the first loads
        self._settings, self._lease, self._threads = settings, lease, threads
        self._policy, self._placement = policy, policy(self.budget.room)
        self._demand = Demand(lease)
        self._next_load: ListedModel | None = None  # once those that make room for it have gone

    def place(self, listed: Sequence[ListedModel], now: float) -> None:
        if self.budget.measure(listed):
            self._placement = self._policy(self.budget.room)
        movable = [model for model in listed if not model.is_resident]
        for model in movable:
            if model.may_load(now) and (refusal := self.budget.refusal(model)):
                model.refuse(refusal)
        usable = [model for model in movable if model.has_thread or model.may_load(now)]
        sizes = self.budget.sizes(usable, now)
        was_settled = len(sizes) == len(usable) and not any(_is_moving(model) for model in sizes)
        if self._next_load not in sizes or any(model.is_slow_to_move(now) for model in sizes):
            self._next_load = self._make_room(sizes, now, is_alone=len(listed) == 1)
        if not self._next_load:
            self.has_filled_the_room |= was_settled
        elif not any(_is_moving(model) and not model.is_slow_to_move(now) for model in sizes):
            model, self._next_load = self._next_load, None
            may_swap = len(movable) > 1 or self._settings.idle_unload
            if model.may_load(now):
                self._threads.load(model, sizes[model], self._settings.reload_cache_bytes if may_swap else 0)

    def _make_room(
        self, sizes: Mapping[ListedModel, int], now: float, *, is_alone: bool
    ) -> ListedModel | None:
        """Unload what the policy says, and return the model to load then."""
        has_a_choice = any(model.phase == "unloaded" for model in sizes)
        self._demand.read([model.registration for model in sizes if has_a_choice], now)
        candidates = {model: self._candidate(model, size, now) for model, size in sizes.items()}
        self._note_what_cannot_fit(candidates)
        move = self._placement.next_move(list(candidates.values()), now)
        by_queue = {model.queue: model for model in sizes}
        to_load = by_queue[move.load] if move.load else None
        if to_load and not is_alone and (refusal := self._deadly(to_load)):
            to_load.refuse(refusal)
            return None
        self.has_filled_the_room |= bool(move.unload)
        for queue in move.unload:
            by_queue[queue].unload()
        return to_load

    def _note_what_cannot_fit(self, candidates: Mapping[ListedModel, Candidate]) -> None:
        kept = [each for each in candidates.values() if each.keep and each.state == "loaded"]
        for model, each in candidates.items():
            has_no_room = each.state == "unloaded" and not self.budget.room.holds([*kept, each])
            if has_no_room and not model.has_no_room:
                log.warning("%s does not fit beside the models that are kept loaded", model.loader.name)
            model.has_no_room = has_no_room

    def _deadly(self, model: ListedModel) -> ModelLoadError | None:
        """A load that keeps killing its process must not take the other models with it each time."""
        if (deaths := load_attempts.deaths(self._lease, model.queue)) < _DEATHS_OF_A_DEADLY_LOAD:
            return None
        why = f"{deaths} workers in a row died while they loaded it, perhaps for lack of memory"
        return ModelLoadError(f"cannot load {model.settings.source}: {why}")

    def _candidate(self, model: ListedModel, size: int, now: float) -> Candidate:
        waiting, monitors, loaded = self._demand.waiting(model.registration), model.monitors, model.loaded
        if model.wanted_since < now:
            waiting.setdefault(LANES[-1 if model.failure else 0], Waiting(1, now - model.wanted_since))
        is_stuck = model.is_slow_to_move(now)  # so its room is taken, whatever the policy would like
        replicas, rank = self._demand.replicas_and_rank(model.registration)
        lanes = [request.claim.lane for request in list(loaded.held.values())] if loaded else []
        return Candidate(
            name=model.queue,
            state="loaded" if is_stuck else model.phase,
            size=model.size(size),
            keep=model.keep or is_stuck,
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


def _is_moving(model: ListedModel) -> bool:
    return model.phase in ("loading", "unloading")
