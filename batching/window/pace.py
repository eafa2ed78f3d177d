"""A pace tells the window how large a batch may grow and how long it may wait.

`Pace` itself has set limits. `AdaptivePace` learns the wait, and `TargetPace` the token budget as well.
"""

import math
from collections import deque
from dataclasses import dataclass

COST_MEMORY = 32  # batches
# Batches whose sizes differ by less than this part of their mean say nothing about the cost of a token.
MIN_SPREAD = 0.1
# A batch counts as at most this many times slower than recent ones, so that a stall bends the fit little.
STALL_FACTOR = 2
# A host that slows down can look like a larger fixed cost, which is never more than the quickest of so many.
QUICKEST_MEMORY = 128  # batches

ARRIVAL_MEMORY = 8  # requests
# Of random arrivals whose mean gap equals the wait, this part follows another within the wait.
LIKELY = 1 - 1 / math.e
LONGEST_WAIT = 0.005

# Claiming and tokenising a large batch takes about this long, in which a GPU gets through several.
LEAD_SECONDS = 0.02
LARGE_BATCH_TOKENS = 4096
MOST_BATCHES_AHEAD = 3
# A claim is sized before it is sent, and must last until the next one is back, with a settle between them.
ROUND_TRIPS_AHEAD = 3
# A slow call may be a large one, or a stall, so the distance to Redis is the quickest of so many.
ROUND_TRIP_MEMORY = 16
# A Redis this near, or a batch quicker than this, is no reason to keep more work from other workers.
NEARBY_SECONDS, SHORTEST_BATCH_SECONDS = 0.002, 0.005

EFFICIENCY = 0.95  # past this, a larger batch gains too little to be worth its latency
PROBE_EVERY = 4  # late batches


@dataclass(frozen=True, slots=True)
class Limits:
    size: int
    tokens: int
    wait: float  # seconds since the oldest item arrived


class Pace:
    """The plain size-or-timeout window. Its subclasses learn from `arrived` and `ran`."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._round_trips = deque([0.0], ROUND_TRIP_MEMORY)
        self._whole_batch_seconds = math.inf
        self._batches_while_preparing = 0

    @property
    def batches_in_hand(self) -> int:
        """How many a worker should hold, besides the one that runs, so that its engine never waits."""
        batch_seconds = max(self._whole_batch_seconds, SHORTEST_BATCH_SECONDS)
        round_trip = min(self._round_trips)
        while_claiming = (
            0 if round_trip < NEARBY_SECONDS else round(ROUND_TRIPS_AHEAD * round_trip / batch_seconds)
        )
        return 1 + self._batches_while_preparing + while_claiming

    def limits(self, now: float) -> Limits:
        """The limits for the next batch. Asked several times a batch, so it must be cheap."""
        return self._limits

    def break_even_tokens(self) -> float | None:
        """How many tokens take as long as a batch's fixed cost, if this pace measures that."""
        return None

    def called_redis(self, seconds: float) -> None:
        self._round_trips.append(seconds)

    def arrived(self, at: float, items: int, tokens: int) -> None:
        """A request was claimed. `at` is when Redis accepted it, so calls may be out of order."""

    def ran(self, now: float, items: int, tokens: int, seconds: float, oldest: float) -> None:
        """A batch just ended. It took `seconds`, and its oldest item had arrived at `oldest`."""
        batches_to_fill_one = min(self._limits.size / items, self._limits.tokens / max(tokens, 1))
        self._whole_batch_seconds = whole = max(seconds * batches_to_fill_one, 1e-6)
        if seconds > LEAD_SECONDS:
            self._batches_while_preparing = 0
        elif tokens >= LARGE_BATCH_TOKENS:  # a small batch says little about the time of a whole one
            self._batches_while_preparing = min(int(LEAD_SECONDS / whole), MOST_BATCHES_AHEAD)


class AdaptivePace(Pace):
    """The default pace: it waits only when recent arrivals suggest that another request will come soon."""

    def __init__(self, size: int, tokens: int) -> None:
        super().__init__(Limits(size, tokens, 0.0))
        self._with_wait = self._limits
        self._cost = CostModel()
        self._arrivals = ArrivalEstimator()

    def limits(self, now: float) -> Limits:
        return self._with_wait if self._arrivals.expects_another else self._limits

    def break_even_tokens(self) -> float | None:
        # When in doubt it says 0. That makes a smaller batch, which settles the doubt.
        return self._cost.break_even_tokens if self._cost.is_fresh else 0.0

    def arrived(self, at: float, items: int, tokens: int) -> None:
        self._arrivals.observe(at, tokens)

    def ran(self, now: float, items: int, tokens: int, seconds: float, oldest: float) -> None:
        super().ran(now, items, tokens, seconds, oldest)
        self._cost.observe(tokens, seconds)
        self._arrivals.update_wait(self._cost, seconds, LONGEST_WAIT)
        self._with_wait = Limits(self._limits.size, self._limits.tokens, self._arrivals.wait)


class TargetPace(AdaptivePace):
    """The pace behind `--target-p99-ms`: the most throughput that a latency target allows, inside `maxima`.

    A request may wait out a batch or two before its own runs, so a batch gets a quarter of the target.
    It gets up to the whole target where smaller batches would waste the engine. Once requests are late,
    only throughput can bring them back, and batches grow to an efficient size however long that takes.
    """

    def __init__(self, maxima: Limits, target_p99: float) -> None:
        super().__init__(maxima.size, maxima.tokens)
        self._maxima = maxima
        self._target = target_p99
        self._late_batches = 0  # in a row

    def ran(self, now: float, items: int, tokens: int, seconds: float, oldest: float) -> None:
        Pace.ran(self, now, items, tokens, seconds, oldest)
        self._cost.observe(tokens, seconds)
        self._late_batches = self._late_batches + 1 if now - oldest > self._target else 0
        self._arrivals.update_wait(self._cost, seconds, min(self._maxima.wait, self._target - seconds))
        budget = max(1, int(min(self._token_budget(), self._maxima.tokens)))
        self._limits = Limits(self._maxima.size, budget, 0.0)
        self._with_wait = Limits(self._maxima.size, budget, self._arrivals.wait)

    def _token_budget(self) -> float:
        cost = self._cost
        budget = max(cost.tokens_within(self._target / 4), cost.tokens_at_efficiency(EFFICIENCY))
        if not self._late_batches:
            return min(budget, cost.tokens_within(self._target))
        # A backlog fills every batch alike, and a wrong cost could never be unlearnt from one size alone.
        return budget if self._late_batches % PROBE_EVERY else 2 * budget


class CostModel:
    """The line `seconds = per_batch + per_token * tokens`, fitted to recent batches by least squares.

    Until batches of different sizes have run, all of the time counts as `per_batch`.
    """

    def __init__(self) -> None:
        self.per_batch = 0.0
        self.per_token = 0.0
        self.is_fresh = False  # recent batches differ enough to tell the two apart
        self.break_even_tokens = math.inf  # as many as take as long as the fixed cost
        self._batches = 0
        self._durations = deque[float](maxlen=QUICKEST_MEMORY)
        self._tokens = self._seconds = self._variance = self._covariance = 0.0  # moving averages

    def observe(self, tokens: int, seconds: float) -> None:
        if self._batches:
            in_proportion = self._seconds * max(1.0, tokens / max(self._tokens, 1))
            seconds = min(seconds, STALL_FACTOR * in_proportion)
        self._batches += 1
        weight = 1 / min(self._batches, COST_MEMORY)
        more_tokens = tokens - self._tokens
        more_seconds = seconds - self._seconds
        self._tokens += weight * more_tokens
        self._seconds += weight * more_seconds
        self._variance = (1 - weight) * (self._variance + weight * more_tokens * more_tokens)
        self._covariance = (1 - weight) * (self._covariance + weight * more_tokens * more_seconds)
        self.is_fresh = self._variance > (MIN_SPREAD * self._tokens) ** 2
        if self.is_fresh:
            self.per_token = max(0.0, self._covariance / self._variance)
        self.per_token = min(self.per_token, self._seconds / max(self._tokens, 1))
        self.per_batch = max(0.0, self._seconds - self.per_token * self._tokens)
        self._durations.append(seconds)
        fixed = min(self.per_batch, *self._durations)
        self.break_even_tokens = fixed / self.per_token if self.per_token else math.inf

    def tokens_within(self, seconds: float) -> float:
        """The largest batch that takes no longer than this."""
        return (seconds - self.per_batch) / self.per_token if self.per_token else math.inf

    def tokens_at_efficiency(self, efficiency: float) -> float:
        """The smallest batch that spends this part of its time on tokens."""
        return self.tokens_within(self.per_batch / (1 - efficiency))


class ArrivalEstimator:
    """The longest wait that would pay, and whether requests have been following each other within it.

    A second request that just misses a batch waits it out, and then pays the cost of a batch again. Holding
    the first for it lowers their summed latency if the gap is under half of what a batch costs beyond one
    request's tokens.
    """

    def __init__(self) -> None:
        self.wait = 0.0
        self.expects_another = False
        self._request_tokens = 0.0
        self._last_arrival = -math.inf
        self._was_close = False
        self._close_part = 0.0

    def observe(self, at: float, tokens: int) -> None:
        close = abs(at - self._last_arrival) < self.wait
        if close or self._was_close:
            self._close_part += (close - self._close_part) / ARRIVAL_MEMORY
        else:
            # One long gap may lie between two bursts. Two in a row mean that the bursts are over.
            self._close_part = 0.0
        self.expects_another = self._close_part > LIKELY
        self._request_tokens += (tokens - self._request_tokens) / ARRIVAL_MEMORY
        self._last_arrival = at
        self._was_close = close

    def update_wait(self, cost: CostModel, last_batch_seconds: float, longest: float) -> None:
        saving = cost.per_batch - cost.per_token * self._request_tokens
        # A lone caller's requests are at least a batch apart, so they never count as close.
        self.wait = max(0.0, min(saving / 2, last_batch_seconds / 2, longest))
