"""`busload up` with its three default models, until each has answered a request over HTTP."""

import time
from functools import partial
from typing import NamedTuple

import psutil

from benchmarks.checks import Vector, check_vectors
from benchmarks.endpoint import Endpoint, vector_in
from benchmarks.figures import Table
from benchmarks.load import closed_loop
from benchmarks.machine import fast_float
from benchmarks.ours import own_home
from benchmarks.plan import Plan, progress
from benchmarks.texts import EMBEDDER, GENERATOR, RERANKER
from benchmarks.versions import RELEASE, TODAY, Version, both_versions
from tests.support.waiting import free_port

QUERY = "how does a kettle work"
REQUESTS = {
    "embeddings": {"model": EMBEDDER, "input": QUERY},
    "rerank": {"model": RERANKER, "query": QUERY, "documents": ["It boils water."]},
    "completions": {"model": GENERATOR, "prompt": QUERY, "max_tokens": 1},
}


class Started(NamedTuple):
    seconds: float
    mebibytes: list[float]  # of each process
    vector: Vector


def run(plan: Plan) -> list[Table]:
    with both_versions(plan.folder) as versions:
        sides = {name: partial(_start, version, own_home(version)) for name, version in versions.items()}
        progress("a first start of each, which fills its caches")
        firsts = {name: start() for name, start in sides.items()}
        rounds = plan.for_long_rounds().alternate(sides)
    for name, side in rounds.items():
        check_vectors(name, [(QUERY, each.vector) for each in side], fast_float())

    ready = Table.of("Time to ready", "s", {name: [r.seconds for r in side] for name, side in rounds.items()})
    note = "The proportional set size of all its processes. Redis is already running, and is left out."
    sizes = {name: [sum(each.mebibytes) for each in side] for name, side in rounds.items()}
    memory = Table.of("Memory", "MiB", sizes, note)
    for name, first in firsts.items():
        ready[name].note = f"{first.seconds:.1f} s at its first start"
        memory[name].note = " + ".join(f"{size:,.0f}" for size in sorted(rounds[name][-1].mebibytes))
    for table in (ready, memory):
        table.compare(TODAY, RELEASE, 0.5, at_most=True)
    return [ready, memory]


def _start(version: Version, home: dict[str, str]) -> Started:
    port, began = free_port(), time.perf_counter()
    models = {"embed": EMBEDDER, "rerank": RERANKER, "generate": GENERATOR}
    flags = {"port": port, "flower_port": free_port(), "data_dir": version.folder / "data", **models}
    up = version.start("up", env=home | {"BUSLOAD_DEVICE": "cpu"}, **flags)
    try:
        up.wait_for(lambda: "busload is ready." in up.log, timeout=600)
        replies = [_post(f"http://127.0.0.1:{port}/v1/{route}", body) for route, body in REQUESTS.items()]
        seconds = time.perf_counter() - began
        parent = psutil.Process(up.pid)
        sizes = [each.memory_full_info().pss for each in (parent, *parent.children(recursive=True))]
        return Started(seconds, [size / 2**20 for size in sizes], vector_in(replies[0]))
    finally:
        up.stop()


def _post(url: str, body: object) -> bytes:
    ((_, reply),) = closed_loop(Endpoint(url, dict).connect, iter([body]), clients=1).answers
    return reply
