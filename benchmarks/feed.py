"""How many passages a second the host can feed a GPU: a file job, Redis and a worker whose model is free.

Two cores cannot show that rate, so it is worked out from the CPU time of whatever cannot use a second core.
"""

import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import orjson
import psutil
import pyarrow.parquet as pq

from benchmarks import texts
from benchmarks.checks import Vector, lowest_cosine
from benchmarks.figures import Table, Target
from benchmarks.plan import Plan
from busload import Client, embed_file
from tests.support.processes import Stack

TARGET = 50_000  # passages a second
DIMENSIONS, PASSAGE_TOKENS = 1024, 128
# The free model answers with the row that the sum of a text's tokens picks.
ANSWERS = np.random.default_rng(0).standard_normal((1021, DIMENSIONS), np.float32)

STAGES = ("drain", "prepare", "engine", "encode")
OTHER, TOKENIZER = "worker: other Python threads", "worker: the tokenizer's threads, without the GIL"
WORKER, JOB, REDIS = "worker: all that share the GIL", "job: all its threads", "Redis: its main thread"
WALL = "wall time, with all of them on this machine"
_THREAD_NAMES = "threads.json"


def run(plan: Plan) -> list[Table]:
    with Stack(plan.folder) as stack:
        jobs = Jobs(stack, plan.size(100_000, 2000))
        turns = plan.alternate({name: partial(jobs.costs, name) for name in ("npy", "parquet")})
    return [table for name, costs in turns.items() for table in _tables(name, costs, jobs.description)]


def _tables(name: str, turns: list[dict[str, float]], description: str) -> list[Table]:
    costs = {side: [turn[side] for turn in turns] for side in turns[0]}
    rates = {side: [1e6 / cost for cost in costs[side]] for side in (WORKER, JOB, REDIS, WALL)}
    allowed = Table.of(f"The rate that each allows, JSONL to .{name}", "passages/s", rates)
    allowed.targets += [
        Target(claim=side, value=allowed[side].median, bound=TARGET, style="plain")
        for side in (WORKER, JOB, REDIS)
    ]
    del costs[WALL]
    return [Table.of(f"CPU time for a passage, JSONL to .{name}", "µs", costs, description), allowed]


class Jobs:
    """Jobs with default options, on one file. Nothing on their way remembers a text."""

    def __init__(self, stack: Stack, rows: int) -> None:
        self._stack, self._rows = stack, rows
        settings = {"BUSLOAD_EMBED": texts.EMBEDDER, "BUSLOAD_DEVICE": "cpu", "BUSLOAD_METRICS_PORT": "0"}
        command = [sys.executable, "-m", "benchmarks.free_embedder", stack.folder / _THREAD_NAMES]
        self._worker = stack.spawn(command, settings)
        passages = texts.take(_passages(), rows)
        self._source = stack.folder / "passages.jsonl"
        self._source.write_bytes(b"".join(orjson.dumps({"text": text}) + b"\n" for text in passages))
        sums, lengths = np.array([(sum(ids), len(ids)) for ids in _tokens(passages)]).T
        self._picked = sums % len(ANSWERS)
        self.description = f"{rows:,} passages of {lengths.mean():.0f} tokens, and {DIMENSIONS:,} dimensions."
        stack.ready(self._worker)
        with Client(stack.url) as client:
            client.embed(passages[:256]).result()

    def costs(self, output_format: str) -> dict[str, float]:
        """Microseconds a passage."""
        output = self._stack.folder / f"vectors.{output_format}"
        before = self._clocks()
        embed_file(self._source, output, url=self._stack.url, overwrite=True)
        after = self._clocks()
        self._check(np.load(output, mmap_mode="r") if output_format == "npy" else _parquet_vectors(output))
        output.unlink()
        return {side: 1e6 * (after[side] - before[side]) / self._rows for side in after}

    def _clocks(self) -> dict[str, float]:
        names = orjson.loads((self._stack.folder / _THREAD_NAMES).read_bytes())
        worker = dict.fromkeys([*(f"worker: {stage}" for stage in STAGES), OTHER, TOKENIZER], 0.0)
        for thread, seconds in _thread_seconds(self._worker.pid).items():
            stage = names.get(str(thread), "").partition("-")[0]
            worker[f"worker: {stage}" if stage in STAGES else OTHER if stage else TOKENIZER] += seconds
        tokenizer, redis = worker.pop(TOKENIZER), self._stack.redis.process.pid
        return {
            **worker,
            WORKER: sum(worker.values()),
            TOKENIZER: tokenizer,
            "job: the caller's thread, which checks the input": time.thread_time(),
            "job: its loop, and the thread that syncs its files": time.process_time() - time.thread_time(),
            JOB: time.process_time(),
            REDIS: _thread_seconds(redis)[redis],
            WALL: time.perf_counter(),
        }

    def _check(self, vectors: Vector) -> None:
        for start in range(0, max(self._rows, len(vectors)), 4096):
            part = slice(start, start + 4096)
            lowest_cosine("the job", vectors[part], ANSWERS[self._picked[part]], 0.99999)


def _passages() -> Iterator[str]:
    """Runs of the manual's words, of half to one and a half times `PASSAGE_TOKENS`, and all distinct."""
    words = texts.manual_words()
    starts = np.cumsum([0, *(len(ids) - 2 for ids in _tokens(words))])  # two tokens frame any text
    rng, seen = np.random.default_rng(1), set[str]()
    while True:
        first = rng.integers(starts[-1] - 2 * PASSAGE_TOKENS)
        start, stop = starts.searchsorted([first, first + int(PASSAGE_TOKENS * rng.uniform(0.5, 1.5))])
        if (text := " ".join(words[start:stop])) not in seen:
            seen.add(text)
            yield text


def _tokens(passages: list[str]) -> Iterator[list[int]]:
    for start in range(0, len(passages), 1024):
        encodings = texts.tokenizer(texts.EMBEDDER).encode_batch_fast(passages[start : start + 1024])
        yield from (encoding.ids for encoding in encodings)


def _parquet_vectors(path: Path) -> Vector:
    flat: Vector = pq.read_table(path)["embedding"].combine_chunks().flatten().to_numpy()
    return flat.reshape(-1, DIMENSIONS)


def _thread_seconds(pid: int) -> dict[int, float]:
    return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process(pid).threads()}
