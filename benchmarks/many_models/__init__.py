"""One worker with twenty models and room for three, under its own placement and under least recently used."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import texts
from benchmarks.checks import Vector, check_vectors
from benchmarks.figures import Table
from benchmarks.load import Round, Send, on_schedule, percentile_ms
from benchmarks.machine import DEVICE, fast_float
from benchmarks.many_models.copies import signs, write_copy
from benchmarks.many_models.traffic import arrivals
from benchmarks.ours import loads_so_far, own_home
from benchmarks.plan import Plan, progress
from busload import AsyncClient
from tests.support.processes import Stack

MODELS, ROOM, SECONDS, SEED = 20, 3, 10, 1
BURSTS_A_SECOND = {"light traffic": 3, "heavy traffic": 8}
FEW = 5  # Ray Serve's default for `max_ongoing_requests`
OURS, LRU, LRU_ON_QUEUES = "busload", f"LRU, {FEW} requests at a time", "LRU that sees every request"
_USE_LRU = "use-lru"  # a file, for worker.py

Query = tuple[int, str]  # a model's number, and a text


@dataclass(frozen=True)
class Played:
    round: Round[Query, Vector]
    loads: int


def run(plan: Plan) -> list[Table]:
    models, room = plan.size((MODELS, ROOM), (2, 1))
    with TemporaryDirectory() as folder, Stack(plan.folder) as stack:
        _start_worker(stack, _write_models(Path(folder), models), room)
        return [table for load in BURSTS_A_SECOND for table in _compare(plan, stack, models, load)]


def _compare(plan: Plan, stack: Stack, models: int, load: str) -> list[Table]:
    seconds, use_lru = plan.size(SECONDS, 2), stack.folder / _USE_LRU
    traffic = zip(arrivals(models, BURSTS_A_SECOND[load], seconds, SEED), texts.queries(), strict=False)
    schedule = [(arrival.seconds, (arrival.model, text)) for arrival, text in traffic]

    def play(*, lru: bool, at_a_time: int = len(schedule)) -> Played:
        if lru:
            use_lru.touch()
        before = loads_so_far(stack)
        measured = on_schedule(partial(_connect, stack.url, at_a_time), schedule)
        loads = loads_so_far(stack) - before
        use_lru.unlink(missing_ok=True)
        return Played(measured, loads)

    sides = {OURS: partial(play, lru=False), LRU_ON_QUEUES: partial(play, lru=True)}
    played = plan.for_long_rounds().alternate(sides)
    progress(f"one round: {LRU}")
    played[LRU] = [play(lru=True, at_a_time=FEW)]

    for side, rounds in played.items():
        answers = [answer for each in rounds for answer in each.round.answers]
        unflipped = [(text, vector * signs(model, len(vector))) for (model, text), vector in answers]
        check_vectors(side, unflipped, fast_float())
    asked = len({model for _, (model, _) in schedule})
    return _tables(played, load, f"{len(schedule):,} queries in {seconds} s, to {asked} of {models} models.")


def _write_models(folder: Path, models: int) -> Path:
    listing = folder / "models.toml"
    with listing.open("w") as file:
        for number in range(models):
            write_copy(number, folder / str(number))
            print(f"[models.copy-{number}]\nembed = '{folder / str(number)}'", file=file)
    return listing


def _start_worker(stack: Stack, listing: Path, room: int) -> None:
    """Wait until every model has had its first load, which is slower than the rest."""
    settings = {"MODELS": listing, "MAX_LOADED_MODELS": room, "DEVICE": DEVICE, "METRICS_PORT": 0}
    env = own_home(stack) | {f"BUSLOAD_{name}": str(value) for name, value in settings.items()}
    worker = stack.spawn(
        [sys.executable, "-m", "benchmarks.many_models.worker", stack.folder / _USE_LRU], env
    )
    worker.wait_for(lambda: stack.survey().workers)
    worker.wait_for(lambda: all(each.load_seconds for each in stack.survey().workers), 600)


@asynccontextmanager
async def _connect(url: str, at_a_time: int) -> AsyncIterator[Send[Query, Vector]]:
    door = asyncio.Semaphore(at_a_time)  # which lets requests in as they arrived

    async def send(query: Query) -> Vector:
        model, text = query
        async with door:
            handle = await client.embed(text, model=f"copy-{model}")
            return (await handle.result()).vectors[0]

    async with AsyncClient(url) as client:
        yield send


def _tables(played: dict[str, list[Played]], load: str, workload: str) -> list[Table]:
    def table(title: str, unit: str, figure: Callable[[Played], float]) -> Table:
        samples = {side: list(map(figure, rounds)) for side, rounds in played.items()}
        return Table.of(f"{title}, {load}", unit, samples)

    loads = table("Loads", "loads", lambda each: each.loads)
    rate = table("Throughput", "requests/s", lambda each: each.round.rate)
    p99 = table("p99 latency", "ms", lambda each: percentile_ms(each.round.latencies, 99))
    median = table("Median latency", "ms", lambda each: percentile_ms(each.round.latencies, 50))
    loads.notes.append(workload)
    for theirs in (LRU, LRU_ON_QUEUES):
        loads.compare(OURS, theirs, 0.2, at_most=True)
        rate.compare(OURS, theirs, 3)
        p99.compare(OURS, theirs, 1, at_most=True)
    return [loads, rate, p99, median]
