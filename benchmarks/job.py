"""A file job against the engine alone, and what the job and live queries cost each other."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import NamedTuple

import numpy as np

from benchmarks import texts
from benchmarks.callers import Queue
from benchmarks.checks import Vector, WrongAnswer, check_vectors
from benchmarks.figures import Table
from benchmarks.in_process import passages_per_second
from benchmarks.load import Round, open_loop, percentile_ms
from benchmarks.machine import DEVICE, fast_float
from benchmarks.ours import start_worker
from benchmarks.plan import Plan
from benchmarks.texts import EMBEDDER
from busload import embed_file
from busload.workers.engines.encoder import embed
from busload.workers.engines.protocol import EngineOptions
from tests.support.processes import Stack

QUERIES_A_SECOND = 10
SECONDS = 10  # long enough that a job is more than its start and its last batch

ENGINE, ALONE, SHARING = "the engine in this process", "job alone", "job beside queries"
IDLE, BUSY = "idle", "beside a job"


class Turn(NamedTuple):
    rate: float = 0.0
    latencies: tuple[float, ...] = ()


class Jobs:
    """Jobs and queries for one worker, on texts that it has not seen."""

    def __init__(self, stack: Stack, rows: int) -> None:
        self._stack, self._rows = stack, rows
        self._passages, self._queries = texts.passages(), texts.ahead(texts.queries, 1024)
        self._connect = Queue(stack.url, EMBEDDER).embed
        self._numbers = count()

    def queries_alone(self, seconds: float) -> Turn:
        return Turn(
            latencies=_checked(
                open_loop(self._connect, self._queries, QUERIES_A_SECOND, lambda at: at > seconds)
            )
        )

    def job(self, *, beside_queries: bool) -> Turn:
        source = self._stack.folder / f"passages-{next(self._numbers)}.txt"
        source.write_text("\n".join(passages := texts.take(self._passages, self._rows)), encoding="utf-8")
        output = source.with_suffix(".npy")

        def timed() -> float:
            start = time.perf_counter()
            embed_file(source, output, url=self._stack.url)
            return time.perf_counter() - start

        live: Round[str, Vector] | None = None
        with ThreadPoolExecutor(1) as thread:
            job = thread.submit(timed)
            if beside_queries:
                live = open_loop(self._connect, self._queries, QUERIES_A_SECOND, lambda _: job.done())
        seconds, vectors = job.result(), np.load(output)
        if len(vectors) != self._rows:
            raise WrongAnswer(f"the job wrote {len(vectors)} vectors for {self._rows} rows")
        check_vectors("the job", zip(passages, vectors, strict=True), fast_float())
        return Turn(self._rows / seconds, _checked(live) if live else ())


def run(plan: Plan) -> list[Table]:
    with Stack(plan.folder) as stack:
        worker = start_worker(stack, embed=EMBEDDER)
        engine, passages = embed.load(EngineOptions(EMBEDDER, device=DEVICE)), texts.passages()
        stack.ready(worker)
        rows = int(plan.seconds(SECONDS) * passages_per_second(engine, texts.take(passages, 128)))
        jobs = Jobs(stack, rows)
        turns = plan.alternate(
            {
                ENGINE: lambda: Turn(passages_per_second(engine, texts.take(passages, rows))),
                ALONE: lambda: jobs.job(beside_queries=False),
                SHARING: lambda: jobs.job(beside_queries=True),
                IDLE: lambda: jobs.queries_alone(plan.seconds(SECONDS)),
            }
        )
    rates = {side: [turn.rate for turn in turns[side]] for side in (ENGINE, ALONE, SHARING)}
    speed = Table.of(
        "A file job", "passages/s", rates, f"Each job is {rows:,} lines to a .npy file, timed whole."
    )
    speed.compare(ALONE, ENGINE, 0.9, style="percent")
    speed.compare(SHARING, ALONE, 0.75, style="percent")
    pooled = {
        name: [latency for turn in turns[side] for latency in turn.latencies]
        for name, side in {IDLE: IDLE, BUSY: SHARING}.items()
    }
    latency = Table.of(
        f"Queries at {QUERIES_A_SECOND} a second",
        "ms",
        {
            f"{name}, p{percent}": [percentile_ms(pooled[name], percent)]
            for percent in (50, 99)
            for name in pooled
        },
        f"Open-loop arrivals, rounds pooled: {len(pooled[IDLE])} idle, {len(pooled[BUSY])} beside a job.",
    )
    latency.compare(f"{BUSY}, p99", f"{IDLE}, p99", 5, at_most=True)
    return [speed, latency]


def _checked(measured: Round[str, Vector]) -> tuple[float, ...]:
    check_vectors("busload", measured.answers, fast_float())
    return tuple(measured.latencies)
