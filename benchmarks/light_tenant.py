"""What another tenant's backlog in the same lane costs a light tenant, and what they get done together."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import texts
from benchmarks.checks import Vector, check_cheap, check_vectors
from benchmarks.figures import Table
from benchmarks.load import Round, open_loop, percentile_ms
from benchmarks.machine import fast_float
from benchmarks.ours import Queue, paused, start_worker, tokens_served
from benchmarks.plan import Plan
from benchmarks.texts import EMBEDDER
from busload.batching.window.line import URGENCY_SECONDS
from tests.support.processes import Process, Stack
from tests.support.tenants import set_tenant

BACKLOG = 50_000
CALL_MS = 50  # of the stand-in
# A worker is stopped during the other fleet's turns, and its lane must have room for the whole backlog.
FLAGS = {"lease": "300", "max_queued_bytes": "1GiB"}

IDLE, ALONE, SHARING = "idle", "one tenant", "both tenants"
BUSY = "beside the backlog"


@dataclass(frozen=True)
class Case:
    title: str
    model: str
    start: Callable[[Stack], Process]
    check: Callable[[list[tuple[str, Vector]]], object]
    queries_a_second: int
    seconds: float


# The two ends of what a batch can cost: nearly all of it for its tokens, or all of it for being a batch.
CASES = (
    Case(
        title="MiniLM",
        model=EMBEDDER,
        start=lambda stack: start_worker(stack, embed=EMBEDDER, **FLAGS),
        check=lambda answers: check_vectors("busload", answers, fast_float()),
        queries_a_second=10,
        seconds=6,
    ),
    Case(
        title=f"{CALL_MS} ms a batch",
        model="cheap",
        start=lambda stack: stack.cheap(
            wait=False, env={"CHEAP_CALL_MS": str(CALL_MS)}, max_batch_tokens=1024, **FLAGS
        ),
        check=lambda answers: check_cheap("busload", answers, dimensions=8),
        queries_a_second=30,
        seconds=3,
    ),
)


@dataclass(frozen=True)
class Turn:
    rate: float  # of all tenants' tokens
    queries: Round[str, Vector] = field(default_factory=Round)


class Fleet:
    """One worker with a Redis of its own, where the tenant "heavy" starts each turn with a backlog."""

    def __init__(self, stack: Stack, case: Case, seconds: float, backlog: int) -> None:
        for tenant in ("light", "heavy"):
            set_tenant(stack, tenant)
        self.worker = case.start(stack)
        self._stack = stack
        self._case = case
        self._seconds = seconds
        self._backlog = backlog
        self._queries = texts.ahead(texts.queries, 1024)
        self._passages = texts.passages()

    def without_queries(self) -> Turn:
        self._top_up()
        time.sleep(URGENCY_SECONDS)  # until the worker has stopped expecting the light tenant
        start = self._reading()
        time.sleep(self._seconds)
        return Turn(self._rate_since(*start))

    def with_queries(self) -> Turn:
        self._top_up()
        connect, rate = Queue(self._stack.url, self._case.model, "light").embed, self._case.queries_a_second
        # The first query after a silence waits out a whole batch. This is of a tenant that keeps calling.
        open_loop(connect, iter([next(self._queries)]), rate)
        start = self._reading()
        queries = open_loop(connect, self._queries, rate, lambda at: at > self._seconds)
        return Turn(self._rate_since(*start), queries)

    def _top_up(self) -> None:
        with paused([self.worker]):
            [queue] = self._stack.survey().queues.values()
            missing = texts.take(self._passages, max(0, self._backlog - queue.lanes[0].length))
            Queue(self._stack.url, self._case.model, "heavy").fill(missing)

    def _reading(self) -> tuple[float, int]:
        return time.perf_counter(), tokens_served(self._stack).total()

    def _rate_since(self, then: float, earlier: int) -> float:
        now, tokens = self._reading()
        return (tokens - earlier) / (now - then)


def run(plan: Plan) -> list[Table]:
    return [table for case in CASES for table in _measure(plan, case)]


def _measure(plan: Plan, case: Case) -> list[Table]:
    backlog, seconds = plan.size(BACKLOG, 5000), plan.size(case.seconds, 1)
    folder = plan.folder / Path(case.model).name
    with Stack(folder / "idle") as one, Stack(folder / "busy") as other:
        idle, busy = Fleet(one, case, seconds, 0), Fleet(other, case, seconds, backlog)
        one.ready(idle.worker)
        other.ready(busy.worker)

        def on_the_idle_fleet() -> Turn:
            with paused([busy.worker]):
                return idle.with_queries()

        turns = plan.alternate(
            {IDLE: on_the_idle_fleet, ALONE: busy.without_queries, SHARING: busy.with_queries}
        )
    case.check([answer for side in turns.values() for turn in side for answer in turn.queries.answers])

    pooled = {
        name: [latency for turn in turns[side] for latency in turn.queries.latencies]
        for name, side in {IDLE: IDLE, BUSY: SHARING}.items()
    }
    latency = Table.of(
        f"{case.title}: a light tenant's queries at {case.queries_a_second} a second",
        "ms",
        {f"{name}, p{at}": [percentile_ms(pooled[name], at)] for at in (50, 99) for name in pooled},
        f"Open-loop arrivals, rounds pooled: {len(pooled[IDLE])} idle, {len(pooled[BUSY])} {BUSY}.",
        f"Each turn starts with {backlog:,} one-passage requests of another tenant's in the same lane.",
    )
    latency.compare(f"{BUSY}, p99", f"{IDLE}, p99", 3, at_most=True)
    rates = {side: [turn.rate for turn in turns[side]] for side in (ALONE, SHARING)}
    speed = Table.of(f"{case.title}: all that the worker serves", "tokens/s", rates)
    speed.compare(SHARING, ALONE, 0.95, style="percent")
    return [latency, speed]
