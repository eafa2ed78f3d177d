"""What another tenant's backlog in the same lane costs a light tenant, and what they get done together."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from signal import SIGCONT, SIGSTOP

from benchmarks import texts
from benchmarks.callers import Queue, Vectors
from benchmarks.checks import Vector, check_cheap, check_vectors
from benchmarks.figures import Table
from benchmarks.load import Round, percentile_ms
from benchmarks.machine import fast_float
from benchmarks.ours import start_worker
from benchmarks.plan import Plan
from benchmarks.texts import EMBEDDER
from benchmarks.versions import RELEASE, TODAY, Version, running
from busload.batching.window.line import URGENCY_SECONDS
from tests.support.processes import Process, Stack
from tests.support.scrapes import Scrape

BACKLOG = 50_000
TENANTS = ("light", "heavy")
CALL_MS = 50  # of the stand-in
# A worker is stopped during the other fleets' turns, and its lane must have room for the whole backlog.
FLAGS = {"lease": "600", "batch_timeout": "600", "max_queued_bytes": "1GiB"}

IDLE, ALONE, SHARING = "idle", "the backlog alone", "beside the backlog"


@dataclass(frozen=True)
class Case:
    title: str
    model: str
    start: Callable[[Stack], Process]
    check: Callable[[list[tuple[str, Vector]]], object]
    queries_a_second: int
    seconds: float
    least_share: float  # of the throughput of the backlog alone
    versions: tuple[str, ...]


# The two ends of what a batch can cost: nearly all of it for its tokens, or all of it for being a batch.
CASES = (
    Case(
        title="MiniLM",
        model=EMBEDDER,
        start=lambda stack: start_worker(stack, embed=EMBEDDER, **FLAGS),
        check=lambda answers: check_vectors("busload", answers, fast_float()),
        queries_a_second=10,
        seconds=6,
        least_share=0.85,
        versions=(TODAY, RELEASE),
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
        least_share=0.95,
        versions=(TODAY,),
    ),
)


@dataclass(frozen=True)
class Turn:
    rate: float  # of all tenants' tokens
    queries: Vectors = field(default_factory=Round)


class Fleet:
    """One worker with a Redis of its own, where the tenant "heavy" starts each turn with its backlog."""

    def __init__(self, version: Version, case: Case, seconds: float, backlog: int) -> None:
        self._version, self._case, self._seconds = version, case, seconds
        self._queries = texts.ahead(texts.queries, 1024)
        self._passages = texts.passages()
        self._backlog = backlog
        self._light, self._heavy = (Queue(version.url, case.model, tenant) for tenant in TENANTS)
        for tenant in TENANTS:
            version.command("tenants", "set", tenant)
        self._worker = version.ready(case.start(version))
        self._worker.signal(SIGSTOP)

    def without_queries(self) -> Turn:
        with self._working():
            time.sleep(URGENCY_SECONDS)  # until the worker has stopped expecting the light tenant
            start = self._reading()
            time.sleep(self._seconds)
            return Turn(self._rate_since(*start))

    def with_queries(self) -> Turn:
        rate = self._case.queries_a_second
        queries = texts.take(self._queries, round(2 * rate * self._seconds))
        with self._working():
            # The first query after a silence waits out a whole batch. This is of a tenant that keeps calling.
            self._version.as_client(self._light.trickle, [next(self._queries)], rate, 0)
            start = self._reading()
            measured = self._version.as_client(self._light.trickle, queries, rate, self._seconds)
            return Turn(self._rate_since(*start), measured)

    def _top_up(self) -> None:
        [model] = self._version.status()["models"]
        missing = self._backlog - sum(lane["length"] for lane in model["lanes"])
        self._version.as_client(self._heavy.fill, texts.take(self._passages, missing))

    @contextmanager
    def _working(self) -> Iterator[None]:
        if self._backlog:
            self._top_up()
        self._worker.signal(SIGCONT)
        yield
        self._worker.signal(SIGSTOP)

    def _reading(self) -> tuple[float, float]:
        tokens = Scrape(self._worker.metrics_url)("batch_tokens_sum") or 0
        return time.perf_counter(), tokens

    def _rate_since(self, then: float, earlier: float) -> float:
        now, tokens = self._reading()
        return (tokens - earlier) / (now - then)


def run(plan: Plan) -> list[Table]:
    backlog = plan.size(BACKLOG, 5000)
    return [table for case in CASES for table in _tables(case, _measure(plan, case, backlog), backlog)]


def _measure(plan: Plan, case: Case, backlog: int) -> dict[str, list[Turn]]:
    seconds, sides = plan.size(case.seconds, 1), {}
    with ExitStack() as stacks, ThreadPoolExecutor(2) as threads:
        for name in case.versions:
            folder = plan.folder / Path(case.model).name / name
            versions = [stacks.enter_context(running(name, folder / each)) for each in ("idle", "busy")]
            idle, busy = threads.map(Fleet, versions, [case] * 2, [seconds] * 2, [0, backlog])
            sides[f"{name}, {IDLE}"] = idle.with_queries
            sides[f"{name}, {ALONE}"] = busy.without_queries
            sides[f"{name}, {SHARING}"] = busy.with_queries
        turns = plan.alternate(sides)
    case.check([answer for side in turns.values() for turn in side for answer in turn.queries.answers])
    return turns


def _tables(case: Case, turns: dict[str, list[Turn]], backlog: int) -> list[Table]:
    pooled = {
        side: [latency for turn in own for latency in turn.queries.latencies]
        for side, own in turns.items()
        if not side.endswith(ALONE)
    }
    latency = Table.of(
        f"{case.title}: a light tenant's queries at {case.queries_a_second} a second",
        "ms",
        {f"{side}, p{at}": [percentile_ms(pooled[side], at)] for at in (50, 99) for side in pooled},
        f"Open-loop arrivals, rounds pooled: {len(pooled[f'{TODAY}, {SHARING}'])} for each side.",
        f"Each turn starts with {backlog:,} one-passage requests of another tenant's, in the same lane.",
    )
    rates = {side: [turn.rate for turn in own] for side, own in turns.items() if not side.endswith(IDLE)}
    speed = Table.of(f"{case.title}: all that the worker serves", "tokens/s", rates)
    latency.compare(f"{TODAY}, {SHARING}, p99", f"{TODAY}, {IDLE}, p99", 3, at_most=True)
    speed.compare(f"{TODAY}, {SHARING}", f"{TODAY}, {ALONE}", case.least_share, style="percent")
    for name in case.versions:
        slow, fast = (latency[f"{name}, {side}, p99"] for side in (SHARING, IDLE))
        slow.note = f"{slow.median / fast.median:.1f}× idle"
        shared, alone = (speed[f"{name}, {side}"] for side in (SHARING, ALONE))
        shared.note = f"{shared.median / alone.median:.0%} of {ALONE}"
    return [latency, speed]
