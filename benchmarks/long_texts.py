"""What 16 texts of a million characters in the bulk lane cost an urgent query, and the worker's memory."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import count
from multiprocessing import get_context
from typing import NamedTuple

import psutil

from benchmarks import texts
from benchmarks.callers import Queue
from benchmarks.checks import WrongAnswer, check_vectors
from benchmarks.figures import Table, Target
from benchmarks.load import open_loop, percentile_ms
from benchmarks.machine import fast_float
from benchmarks.ours import start_worker
from benchmarks.plan import Plan
from benchmarks.texts import EMBEDDER
from busload import Client
from tests.support.processes import Stack

QUERIES_A_SECOND = 20
SECONDS = 10
TEXTS, CHARACTERS = 16, 1_000_000
MOST_GROWTH_MIB = 200

ORDINARY, HUGE, SEAMLESS = "passages", '"1," repeated', "one word"


class Turn(NamedTuple):
    latencies: list[float]
    peak_mib: float


def run(plan: Plan) -> list[Table]:
    passages, queries, numbers = texts.passages(), texts.ahead(texts.queries, 1024), count()

    def huge(unit: str) -> list[str]:
        size = plan.size(CHARACTERS, 50_000)
        return [f"{next(numbers)} {unit * size}"[:size] for _ in range(TEXTS)]

    bulk = {
        ORDINARY: partial(texts.take, passages, TEXTS),
        HUGE: partial(huge, "1,"),
        SEAMLESS: partial(huge, "x"),
    }
    # Another caller is another process: in this one, its encoding would hold the GIL against the queries.
    with Stack(plan.folder) as stack, ProcessPoolExecutor(1, get_context("spawn")) as sender:
        worker = psutil.Process(stack.ready(start_worker(stack, embed=EMBEDDER)).pid)
        turn = partial(_turn, stack.url, sender, worker, queries, plan.seconds(SECONDS))
        usual_peak = turn(bulk[ORDINARY]).peak_mib
        turns = plan.alternate({side: partial(turn, make) for side, make in bulk.items()})

    pooled = {side: [latency for each in turns[side] for latency in each.latencies] for side in bulk}
    latency = Table.of(
        f"Urgent queries at {QUERIES_A_SECOND} a second, beside bulk requests of {TEXTS} texts",
        "ms",
        {f"{side}, p{at}": [percentile_ms(pooled[side], at)] for at in (50, 99) for side in bulk},
        f"Open-loop arrivals, rounds pooled. All texts but the passages have {CHARACTERS:,} characters.",
    )
    for at in (50, 99):
        latency.compare(f"{HUGE}, p{at}", f"{ORDINARY}, p{at}", 1, at_most=True)
    growth = max(each.peak_mib for side in bulk for each in turns[side]) - usual_peak
    memory = Table.of(
        "The worker's peak memory", "MiB", {"before": [usual_peak], "after": [usual_peak + growth]}
    )
    memory.chart = "none"
    memory.targets = [
        Target(claim="growth in MiB", value=growth, bound=MOST_GROWTH_MIB, at_most=True, style="plain")
    ]
    return [latency, memory]


def _embed_in_bulk(url: str, bulk: list[str]) -> None:
    with Client(url) as client:
        if len(client.embed(bulk, priority=9, truncate=True).result(300).vectors) != TEXTS:
            raise WrongAnswer("a bulk request lacks vectors")


def _turn(
    url: str,
    sender: ProcessPoolExecutor,
    worker: psutil.Process,
    queries: Iterator[str],
    seconds: float,
    bulk: Callable[[], list[str]],
) -> Turn:
    """Queries, while one bulk request after another goes through the worker."""
    over = threading.Event()

    def send_bulk() -> None:
        while not over.is_set():
            sender.submit(_embed_in_bulk, url, bulk()).result()

    def watch_memory() -> float:
        peak = 0
        while not sending.done():
            peak = max(peak, worker.memory_info().rss)
            time.sleep(0.01)
        return peak / 2**20

    with ThreadPoolExecutor(2) as threads:
        sending = threads.submit(send_bulk)
        watching = threads.submit(watch_memory)
        try:
            live = open_loop(Queue(url, EMBEDDER).embed, queries, QUERIES_A_SECOND, lambda at: at > seconds)
        finally:
            over.set()
    sending.result()
    check_vectors("busload", live.answers, fast_float())
    return Turn(live.latencies, watching.result())
