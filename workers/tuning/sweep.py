"""Measure an engine behind the window, at several batch sizes, waits and loads."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle, islice
from statistics import fmean

from busload.batching.window.line import Ticket
from busload.batching.window.pace import Limits, Pace
from busload.batching.window.replay import replay
from busload.batching.window.window import WindowBatch
from busload.errors import BusloadError
from busload.workers.engines.protocol import BatchEngine, Item

LOADS = (0.2, 0.5, 0.7, 0.9)  # parts of the best batch size's capacity
BUSIEST = 0.95  # any nearer to its capacity, a setting's queue grows for longer than a point lasts
SIZE_STEP = 4
CAPACITY_TIME = 0.2  # the part of a sweep that finds each size's capacity
CAPACITY_ROUNDS = 3
FEWEST_REQUESTS, MOST_REQUESTS = 20, 20_000  # for one point
TIE = 1.1  # p99s this close are as good as each other


@dataclass(frozen=True)
class Point:
    """How a setting did under one load."""

    limits: Limits
    capacity: float  # items/s under a backlog
    throughput: float  # items/s offered and served
    p50: float
    p99: float
    requests: int


def recommend(points: Sequence[Point], target_p99: float | None) -> Point | None:
    """The point with the most throughput within the target, and of those the one with the lowest p99."""
    within = [point for point in points if target_p99 is None or point.p99 <= target_p99]
    if not within:
        return None
    most = max(point.throughput for point in within)
    busiest = [point for point in within if point.throughput == most]
    lowest = min(point.p99 for point in busiest)
    tied = [point for point in busiest if point.p99 <= lowest * TIE]
    return max(tied, key=lambda point: (point.capacity, -point.limits.wait))


class Sweep:
    """A trial of settings on one-item requests. Every batch really runs; only idle time is skipped."""

    def __init__(
        self, engine: BatchEngine, samples: Sequence[Item], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._engine = engine
        self._clock = clock
        self._samples = random.Random(0).sample(samples, len(samples))

    def points(self, seconds: float) -> Iterator[Point]:
        """Measure for about this long."""
        capacities = self._capacities(self._sizes(), seconds * CAPACITY_TIME)
        lone_seconds = 1 / next(iter(capacities.values()))
        waits = [0.0, *sorted({max(1, round(lone_seconds * 1000 * times)) / 1000 for times in (1, 4)})]
        rates = [load * max(capacities.values()) for load in LOADS]
        plan = [
            (Limits(limits.size, limits.tokens, wait), capacity, rate)
            for rate in rates
            for limits, capacity in capacities.items()
            for wait in (waits if limits.size > 1 else waits[:1])
            if rate < BUSIEST * capacity
        ]
        # Under a light load the batches are small, and the engine is busy for longer than capacity implies.
        seconds_per_request = sum(min(lone_seconds, 1 / rate) for _, _, rate in plan)
        affordable = int(seconds * (1 - CAPACITY_TIME) / seconds_per_request)
        requests = min(max(affordable, FEWEST_REQUESTS), MOST_REQUESTS)
        for limits, capacity, rate in plan:
            latencies = sorted(self._latencies(limits, _poisson(requests, rate)))
            p50, p99 = (latencies[math.ceil(part * requests) - 1] for part in (0.5, 0.99))
            yield Point(limits, capacity, rate, p50, p99, requests)

    def _sizes(self) -> list[Limits]:
        """From one item up to the engine's limits, each with the tokens for items twice the usual length."""
        info = self._engine.info
        item_tokens = 2 * fmean(item.tokens for item in self._samples)
        sizes = [Limits(info.max_batch_size, info.max_batch_tokens, 0.0)]
        size = min(info.max_batch_size, 2 * _power_of_two(info.max_batch_tokens / item_tokens))
        while size > 1 or sizes[0].size > 1:
            size = max(1, size // SIZE_STEP)
            sizes.insert(0, Limits(size, min(info.max_batch_tokens, _power_of_two(size * item_tokens)), 0.0))
        return sizes

    def _capacities(self, sizes: Sequence[Limits], seconds: float) -> dict[Limits, float]:
        """The sizes take turns, so that a drift in the machine's speed favours none of them."""
        time_slice = seconds / len(sizes) / CAPACITY_ROUNDS
        mean_tokens = fmean(item.tokens for item in self._samples)
        tokens = dict.fromkeys(sizes, 0)
        busy = dict.fromkeys(sizes, 0.0)
        backlog = (Ticket(item, [item.tokens]) for item in cycle(self._samples))
        for limits in [*sizes] * CAPACITY_ROUNDS:
            for now, batch in replay(backlog, Pace(limits), self._run):
                tokens[limits] += batch.tokens
                if now >= time_slice:
                    busy[limits] += now
                    break
        # Counted in tokens, since one size may have drawn longer texts than another.
        return {limits: tokens[limits] / mean_tokens / busy[limits] for limits in sizes}

    def _latencies(self, limits: Limits, times: Sequence[float]) -> Iterator[float]:
        items = islice(cycle(self._samples), len(times))
        arrivals = (Ticket(item, [item.tokens], arrived=at) for item, at in zip(items, times, strict=True))
        for now, batch in replay(arrivals, Pace(limits), self._run):
            yield from (now - span.ticket.arrived for span in batch.spans)

    def _run(self, batch: WindowBatch[Item]) -> float:
        items = [span.ticket.request for span in batch.spans]
        start = self._clock()
        try:
            self._engine.run(items)
        except (MemoryError, RuntimeError) as error:
            raise BusloadError(
                f"the model failed on a batch of {batch.size} items and {batch.tokens} tokens "
                f"({type(error).__name__}); if it ran out of memory, lower --max-batch-tokens"
            ) from error
        return self._clock() - start


def _poisson(count: int, rate: float) -> list[float]:
    """Random arrival times at exactly this mean rate. Every setting meets the same ones."""
    rng = random.Random(0)
    times = list(accumulate(rng.expovariate(1) for _ in range(count)))
    return [at / times[-1] * count / rate for at in times]


def _power_of_two(at_least: float) -> int:
    return 1 << max(0, math.ceil(math.log2(at_least)))
