"""Workers that follow a placement policy in simulated time, with one queue for each model."""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, replace

from busload.batching.placement import Candidate, Placement, Waiting

TICK = 0.05
TOKENS_PER_SECOND = 1000
_NEWS_TICKS = 10  # between heartbeats


@dataclass(frozen=True)
class Model:
    name: str
    size: int = 1
    load_seconds: float = 1.0
    keep: bool = False


@dataclass(eq=False)
class Request:
    model: str
    arrived: float
    tokens: float = 10
    lane: int = 0
    deadline: float = math.inf
    began: float = math.inf
    ended: float = math.inf


class Host:
    def __init__(self, models, placement, rank, known):
        self.models = {model.name: model for model in models}
        self.placement, self.loads, self.loaded_at = placement, [], math.inf
        self.candidates = {
            model.name: Candidate(
                name=model.name,
                state="unloaded",
                size=model.size,
                keep=model.keep,
                load_seconds=model.load_seconds if known else None,
                tokens_per_second=TOKENS_PER_SECOND,
                waiting={},
                in_hand=0,
                since=0.0,
                last_used=-math.inf,
                replicas=0,
                rank=rank(index),
            )
            for index, model in enumerate(models)
        }

    def having(self, *states):
        return [name for name, each in self.candidates.items() if each.state in states]

    def place(self, backlog, replicas, now):
        if now >= self.loaded_at:
            (name,), self.loaded_at = self.having("loading"), math.inf
            self._change(name, state="loaded", since=now, load_seconds=self.models[name].load_seconds)
        for name, each in self.candidates.items():
            if each.waiting or name in backlog or each.replicas != replicas[name]:
                self._change(name, waiting=backlog.get(name, {}), replicas=replicas[name])
        move = self.placement.next_move(list(self.candidates.values()), now)
        for name in move.unload:
            assert self.candidates[name].state == "loaded"
            self._change(name, state="unloaded", since=now)
        if move.load:
            assert self.candidates[move.load].state == "unloaded"
            assert not self.having("loading")
            self._change(move.load, state="loading", since=now)
            self.loads.append((now, move.load))
            self.loaded_at = now + self.models[move.load].load_seconds

    def serve(self, queues, now):
        """The loaded models that have work share the tick evenly."""
        busy = [name for name in self.having("loaded") if any(queues[name].values())]
        for name in busy:
            lane = min(lane for lane, line in queues[name].items() if line)
            line, tokens = queues[name][lane], TICK * TOKENS_PER_SECOND / len(busy)
            self._change(name, last_used=now, lane=lane)
            while line and tokens > 0:
                first = line[0]
                first.began = min(first.began, now)
                first.tokens, tokens = first.tokens - tokens, tokens - first.tokens
                if first.tokens <= 0:
                    line.popleft().ended = now

    def _change(self, name, **fields):
        self.candidates[name] = replace(self.candidates[name], **fields)


class Fleet:
    """Unless the models are `known`, no worker has loaded them before."""

    def __init__(self, models, room, workers=1, known=True, placement=Placement):
        self.hosts = [
            Host(models, placement(room), lambda index, number=number: (number + index) % workers, known)
            for number in range(workers)
        ]
        self.queues = defaultdict(lambda: defaultdict(deque))
        self._ticks, self._news = 0, {}

    @property
    def now(self):
        return self._ticks * TICK

    @property
    def loaded(self):
        return [set(host.having("loaded", "loading")) for host in self.hosts]

    @property
    def loads(self):
        return sorted(load for host in self.hosts for load in host.loads)

    def run(self, until, requests=(), check=lambda: None):
        coming = deque(sorted(requests, key=lambda request: request.arrived))
        while self.now < until:
            while coming and coming[0].arrived <= self.now:
                request = coming.popleft()
                self.queues[request.model][request.lane].append(request)
            self._tick()
            check()
        return self

    def _tick(self):
        if self._ticks % _NEWS_TICKS == 0:
            self._news = dict(zip(self.hosts, self.loaded, strict=True))
        for host in self.hosts:
            host.serve(self.queues, self.now)
        backlog = {name: waiting for name, lanes in self.queues.items() if (waiting := self._waiting(lanes))}
        for host in self.hosts:
            others = (name for other, names in self._news.items() if other is not host for name in names)
            host.place(backlog, Counter(others), self.now)
        self._ticks += 1

    def _waiting(self, lanes):
        return {
            lane: Waiting(
                sum(request.tokens for request in line),
                self.now - line[0].arrived,
                line[0].deadline - self.now,
            )
            for lane, line in lanes.items()
            if line
        }
