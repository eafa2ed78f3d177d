"""Which of a worker's models are loaded. A load is the unit of time, so the rules suit any size of model.

The unloaded model with the most pressing backlog goes next, in place of those that would be missed least. One
that is in use first gets a turn, several times as long as its load, so the device does not thrash.

No model starves. With N models whose longest load takes L, one that no worker has loaded begins its load
within (PATIENCE + (TURN + 1) * N) * L, plus the time that unloads take and NEWS_SECONDS for each rank.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

TURN = 4  # loads; twice as many for each lane by which the model is more urgent than the one that waits
SHORTEST_TURN = 2
PATIENCE = 64  # loads, after which a model goes before all that have waited less, whatever their lanes
NEWS_SECONDS = 0.6  # by when other workers know of a load
SHORTEST_LOAD_SECONDS, UNKNOWN_LOAD_SECONDS = 0.25, 2.0

_HEAT_MEMORY = 40  # loads
_DEADLINE_LANE = -2
_RECENT_SECONDS = 30.0


@dataclass(frozen=True)
class Waiting:
    """What waits in one lane."""

    tokens: float
    oldest: float  # seconds waited
    deadline: float = math.inf  # seconds left


@dataclass(frozen=True)
class Candidate:
    name: str
    state: Literal["unloaded", "loading", "loaded", "unloading"]
    size: int  # bytes: measured, or else its grant
    keep: bool
    load_seconds: float | None  # None if it has never been loaded here
    tokens_per_second: float | None  # of busy time
    waiting: Mapping[int, Waiting]  # by lane, only those with work
    in_hand: int  # requests
    since: float  # when it entered its state
    last_used: float  # when it last held a request
    replicas: int  # other workers that have it loaded or loading
    rank: int  # this worker's place, from 0, among those that list it
    lane: int = 0  # the most urgent among the requests that it holds, or last held
    dismissed: bool = False  # it was unloaded by order, so only a request brings it back

    @property
    def load_cost(self) -> float:
        if self.load_seconds is None:
            return UNKNOWN_LOAD_SECONDS
        return max(self.load_seconds, SHORTEST_LOAD_SECONDS)

    @property
    def tokens(self) -> float:
        return sum(lane.tokens for lane in self.waiting.values())

    @property
    def fill(self) -> float:
        """How much of a turn its backlog would fill."""
        seconds = self.tokens / (self.tokens_per_second or math.inf)
        return min(1.0, seconds / (TURN * self.load_cost))

    @property
    def waiting_lane(self) -> int:
        """Its most urgent. A deadline that a load can meet now, but not after a turn, beats any priority."""
        slacks = (lane.deadline - self.load_cost for lane in self.waiting.values())
        is_pressed = any(0 < slack < (TURN + 1) * self.load_cost for slack in slacks)
        return _DEADLINE_LANE if is_pressed else min(self.waiting)

    def idle_seconds(self, now: float) -> float:
        return 0.0 if self.in_hand or self.waiting else now - self.last_used


@dataclass(frozen=True)
class Room:
    memory: float = math.inf
    models: float = math.inf
    idle_unload: float = math.inf

    def holds(self, models: Collection[Candidate]) -> bool:
        """A model that is larger than the room fits alone."""
        return len(models) <= 1 or (len(models) <= self.models and sum(m.size for m in models) <= self.memory)


@dataclass(frozen=True)
class Move:
    load: str | None = None
    unload: Sequence[str] = ()


@dataclass
class _Demand:
    """What has been seen of one model's requests."""

    seen: Candidate
    seen_at: float
    asked_at: float = -math.inf
    heat: float = 0.0  # the part of the recent past that lay within a load of a request
    waiting_since: float = math.inf  # since its queue was last empty, or it last gained or lost a place

    def observe(self, model: Candidate, now: float) -> None:
        asked_for = max(0.0, min(now, self.asked_at + model.load_cost) - self.seen_at)
        memory = _HEAT_MEMORY * model.load_cost
        self.heat = min(1.0, self.heat * math.exp((self.seen_at - now) / memory) + asked_for / memory)
        is_asked = model.in_hand or model.tokens > self.seen.tokens
        self.asked_at = now if is_asked else max(self.asked_at, model.last_used)

        if not model.waiting:
            self.waiting_since = math.inf
        elif model.replicas > self.seen.replicas:
            self.waiting_since = now
        elif self.waiting_since == math.inf:
            self.waiting_since = now - max(lane.oldest for lane in model.waiting.values())
        self.waiting_since = max(self.waiting_since, model.since)
        self.seen, self.seen_at = model, now


class Placement:
    def __init__(self, room: Room) -> None:
        self._room = room
        self._demand: dict[str, _Demand] = {}

    def next_move(self, candidates: Sequence[Candidate], now: float) -> Move:
        """The candidates are in listed order. A move's load starts once its unloads have ended."""
        self._demand = {m.name: self._demand.get(m.name) or _Demand(m, now) for m in candidates}
        for model in candidates:
            self._demand[model.name].observe(model, now)
        if any(model.state in ("loading", "unloading") for model in candidates):
            return Move()

        loaded = [model for model in candidates if model.state == "loaded"]
        if not self._room.holds(loaded):  # one has proved larger than its estimate
            *others, newest = sorted(loaded, key=lambda model: model.since)
            if surplus := self._victims(newest, others, now):
                return _swap(None, surplus)
        kept = [model for model in loaded if model.keep]
        unloaded = [m for m in candidates if m.state == "unloaded" and self._room.holds([*kept, m])]
        if to_keep := next((model for model in unloaded if model.keep), None):
            return _swap(to_keep, self._victims(to_keep, loaded, now))

        patience = PATIENCE * max((model.load_cost for model in candidates), default=0.0)
        if due := [model for model in unloaded if self._is_due(model, now)]:
            return self._follow_backlog(due, loaded, patience, now)
        idle = [m for m in loaded if min(m.idle_seconds(now), now - m.since) >= self._room.idle_unload]
        if idle := [model for model in idle if not model.keep]:
            return _swap(None, idle)
        return self._load_ahead(unloaded, loaded, now)

    def _waited(self, model: Candidate, now: float) -> float:
        """Less a head start for each worker of an earlier rank, so that only one makes each move."""
        return now - self._demand[model.name].waiting_since - model.rank * NEWS_SECONDS

    def _is_due(self, model: Candidate, now: float) -> bool:
        """A backlog earns a replica by outlasting a turn for each worker that has the model."""
        return self._waited(model, now) >= model.replicas * TURN * model.load_cost

    def _follow_backlog(
        self, due: list[Candidate], loaded: list[Candidate], patience: float, now: float
    ) -> Move:
        overdue = [model for model in due if not model.replicas and self._waited(model, now) >= patience]
        if overdue:
            due = [max(overdue, key=lambda model: self._waited(model, now))]
        due.sort(key=lambda model: (model.replicas, -self._pressure(model, now)))
        first = due[0]
        lane = min(0, first.waiting_lane) if overdue else first.waiting_lane
        victims = self._victims(first, loaded, now)
        in_use = [victim for victim in victims if self._is_in_use(victim, len(due), now)]
        if all(self._has_had_its_turn(victim, first, lane, now) for victim in in_use):
            return _swap(first, victims)
        return _swap(next((model for model in due if self._room.holds([*loaded, model])), None), [])

    def _pressure(self, model: Candidate, now: float) -> float:
        """The wait that a load would end, weighed by its lane and by how much work shares it."""
        wait = self._waited(model, now) + model.load_cost
        return wait * (1 + model.fill) * 0.5**model.waiting_lane / (1 + model.rank)

    def _worth(self, model: Candidate, now: float) -> float:
        """How much a loaded model would be missed."""
        idle_turns = model.idle_seconds(now) / (TURN * model.load_cost)
        heat = self._demand[model.name].heat / (1 + idle_turns)
        return (heat + model.fill) * model.load_cost * 0.5**model.lane / (1 + model.replicas)

    def _victims(self, model: Candidate, loaded: list[Candidate], now: float) -> list[Candidate]:
        """Those that must go to make room for a model. The worthiest stay, and then the first listed."""
        staying, victims = [model, *(each for each in loaded if each.keep)], list[Candidate]()
        for each in sorted(loaded, key=lambda each: (-self._worth(each, now), each.replicas)):
            if not each.keep:
                (staying if self._room.holds([*staying, each]) else victims).append(each)
        return victims

    def _is_in_use(self, model: Candidate, rivals: int, now: float) -> bool:
        """A hot model's lull is waited out, until its rivals together have lost as long as a reload takes."""
        return model.idle_seconds(now) * rivals <= self._demand[model.name].heat * model.load_cost

    def _has_had_its_turn(self, victim: Candidate, model: Candidate, lane: int, now: float) -> bool:
        """A replica displaces only a model that has more replicas."""
        if model.replicas and model.replicas >= victim.replicas:
            return False
        turn = max(SHORTEST_TURN, TURN * 2.0 ** (lane - victim.lane)) * victim.load_cost
        return min(now - victim.since, self._waited(model, now)) >= turn

    def _load_ahead(self, unloaded: list[Candidate], loaded: list[Candidate], now: float) -> Move:
        """Fill free room. A first load may also evict, since it finds a model's faults and fingerprint."""
        is_quiet = not any(model.waiting for model in (*loaded, *unloaded))
        wanted = [model for model in unloaded if not model.dismissed]
        for model in sorted(wanted, key=lambda m: (m.load_seconds is not None, m.replicas, m.rank)):
            if model.load_seconds is None:
                victims = self._victims(model, loaded, now)
                if all(is_quiet and victim.idle_seconds(now) > _RECENT_SECONDS for victim in victims):
                    return _swap(model, victims)
            elif model.idle_seconds(now) <= self._room.idle_unload and self._room.holds([*loaded, model]):
                return _swap(model, [])
        return Move()


def _swap(model: Candidate | None, victims: list[Candidate]) -> Move:
    return Move(model.name if model else None, tuple(victim.name for victim in victims))
