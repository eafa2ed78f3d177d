"""A worker with room for one of the three default models: what a swap takes, and what many leave behind."""

import time
from typing import NamedTuple

import psutil

from benchmarks import texts
from benchmarks.checks import WrongAnswer, check_vectors
from benchmarks.figures import Table, Target
from benchmarks.machine import fast_float
from benchmarks.ours import loads_so_far, start_worker
from benchmarks.plan import Plan, progress
from benchmarks.texts import EMBEDDER, GENERATOR, RERANKER
from busload import Client
from tests.support.processes import Stack

SWAPS, SWAPS_A_CYCLE = 200, 20
START, UNLOADED = "a worker's start", "a request to the unloaded model"
BEFORE, AFTER = "before", "after"
QUERY = "how does a kettle work"


class Holdings(NamedTuple):
    mebibytes: float
    threads: int
    descriptors: int


def run(plan: Plan) -> list[Table]:
    with Stack(plan.folder) as stack, Client(stack.url) as client:
        models = {"embed": EMBEDDER, "rerank": RERANKER, "generate": GENERATOR}
        worker = stack.ready(start_worker(stack, max_loaded_models="1", **models))
        cycle = plan.size(SWAPS_A_CYCLE, 4)
        first = _cycle(client, cycle)
        reloads = [_time_a_reload(client) for _ in range(3 * plan.rounds)]

        _cycle(client, cycle)
        loads, before = loads_so_far(stack), _holdings(worker.pid)
        for number in range(plan.size(SWAPS // cycle, 1)):
            progress(f"swaps from {number * cycle}")
            if _cycle(client, cycle) != first:
                raise WrongAnswer("a model answered differently after a swap")
        loads, after = loads_so_far(stack) - loads, _holdings(worker.pid)
        vector = client.embed(QUERY).result().vectors[0]
        worker.stop()
        starts = [_time_a_start(stack) for _ in range(plan.rounds)]
    check_vectors("busload", [(QUERY, vector)], fast_float())

    note = f"The model is {texts.short_name(EMBEDDER)}. The request's time includes evicting another."
    speed = Table.of("Bringing a model back", "s", {UNLOADED: reloads, START: starts}, note)
    speed.compare(UNLOADED, START, 0.1, at_most=True)
    return [speed, *_growth(before, after, loads)]


def _cycle(client: Client, swaps: int) -> list[object]:
    """Each request needs a swap. The generator, whose load is the longest, comes once."""
    answers: list[object] = [client.generate(QUERY, max_tokens=4, temperature=0).result().text]
    for number in range(1, swaps):
        if number % 2:
            answers.append(client.embed(QUERY).result().vectors.tobytes())
        else:
            answers.append(client.rerank(QUERY, ["It boils water."]).result().scores[0])
    return answers


def _time_a_reload(client: Client) -> float:
    client.rerank(QUERY, ["It boils water."]).result()
    time.sleep(0.5)  # or the reranker would still count as in use
    began = time.perf_counter()
    client.embed(QUERY).result()
    return time.perf_counter() - began


def _time_a_start(stack: Stack) -> float:
    began = time.perf_counter()
    worker = stack.ready(start_worker(stack, embed=EMBEDDER))
    seconds = time.perf_counter() - began
    worker.stop()
    return seconds


def _holdings(pid: int) -> Holdings:
    process = psutil.Process(pid)
    return Holdings(process.memory_info().rss / 2**20, process.num_threads(), process.num_fds())


def _growth(before: Holdings, after: Holdings, loads: int) -> list[Table]:
    memory, *counts = tables = [
        Table.of(f"{title}, over {loads} swaps", unit, {BEFORE: [first], AFTER: [last]})
        for title, unit, first, last in zip(
            ("Resident memory", "Threads", "Descriptors"),
            ("MiB", "threads", "open"),
            before,
            after,
            strict=True,
        )
    ]
    memory.compare(AFTER, BEFORE, 1.02, at_most=True, style="percent")
    for table in counts:
        growth = table[AFTER].median - table[BEFORE].median
        table.targets.append(Target(claim="growth", value=growth, bound=0, at_most=True, style="plain"))
    return tables
